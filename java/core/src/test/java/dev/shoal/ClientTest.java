package dev.shoal;

import static dev.shoal.Fixtures.assertFails;
import static dev.shoal.Fixtures.assertInvalid;
import static dev.shoal.Fixtures.directFloats;
import static dev.shoal.Fixtures.readContents;
import static dev.shoal.Fixtures.runInParallel;
import static dev.shoal.Fixtures.startServer;
import static dev.shoal.Fixtures.waitUntil;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import dev.shoal.Fixtures.Task;
import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.time.Duration;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.stream.IntStream;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;

class ClientTest {
  private final Server server = startServer();
  private final Client client = new Client(server.target());

  @AfterEach
  void closeClientAndServer() {
    client.close();
    server.close();
  }

  @Test
  void updatesTakeEffectInOrder() {
    Variable table = client.variable("table", new float[] {1, 2, 3, 4, 5, 6}, 3, 2);
    assertEquals("table: float32[3, 2]", table.toString());
    float[] delta = {1, 1, 1, 1, 1, 1};
    table.add(delta);
    delta[0] = 100; // The queued update no longer refers to the array.
    table.scatterAdd(new long[] {2, 2}, directFloats(10, 20, 30, 40));
    assertArrayEquals(new float[] {2, 3, 4, 5, 46, 67}, table.read(new float[6]));
    assertArrayEquals(
        new float[] {46, 67, 2, 3},
        readContents(table.gather(new int[] {2, 0}, directFloats(0, 0, 0, 0))));
    table.scatterAdd(new long[0], new float[0]);
    table.assign(delta);
    assertArrayEquals(delta, table.read(new float[6]));
  }

  @Test
  void variablesAreSharedByTheirNamesInUtf8() {
    String name = "table/\ud83d\udc1f";
    client.variable(name, new long[] {1}, new long[0]).add(new long[] {2});
    client.close();
    try (Client other = new Client(server.target())) {
      assertEquals(3, other.zeros(name, DataType.INT64).read(new long[1])[0]);
      assertTrue(
          assertThrows(ShoalException.class, () -> other.zeros(name, DataType.INT32))
              .getMessage()
              .contains(name));
    }
  }

  @Test
  void largeValuesRoundTrip() {
    int[] value = IntStream.range(0, 1_000_003).toArray();
    Variable large = client.variable("large", value);
    large.add(value);
    assertArrayEquals(IntStream.of(value).map(i -> 2 * i).toArray(), large.read(value));
  }

  @Test
  void serverAppliesOptimizerSteps() {
    double[] gradient = {3};
    Variable weights = client.zeros("weights", DataType.FLOAT64, 4);
    weights.step(Optimizer.sgd(0.5), new double[] {2, 0, 0, 0});
    weights.step(Optimizer.adagrad(0.5, 7, 0), new long[] {1}, gradient);
    weights.step(Optimizer.adam(0.5, 0.5, 0.75, 1.5), new long[] {2}, gradient);
    // Adam's m is 1.5 and its v 2.25, and at the first step their corrections cancel.
    double[] expected = {-1, -0.5 * 3 / 4, -0.5 * 1.5 / (1.5 + 1.5), 0};
    assertArrayEquals(expected, weights.read(new double[4]), 1e-12);
  }

  @Test
  void threadsShareAClient() {
    Variable counter = client.zeros("counter", DataType.INT64, 4);
    runInParallel(
        4,
        thread -> {
          long[] id = {thread};
          for (int i = 1; i <= 200; i++) {
            counter.scatterAdd(id, new long[] {thread});
            assertEquals(i * thread, counter.gather(id, new long[1])[0]);
          }
        });
  }

  @Test
  void closeLosesNoUpdateOfAnotherThread() {
    Variable counter = client.zeros("counter", DataType.INT32, 1);
    AtomicInteger addCount = new AtomicInteger();
    Task adder =
        new Task(() -> {
          while (true) {
            counter.add(new int[] {1});
            addCount.incrementAndGet();
          }
        });
    waitUntil(() -> addCount.get() > 100);
    client.close();
    assertThrows(IllegalStateException.class, adder::join);
    assertThrows(IllegalStateException.class, client::flush);
    try (Client other = new Client(server.target())) {
      assertEquals(addCount.get(), other.zeros("counter", DataType.INT32, 1).read(new int[1])[0]);
    }
  }

  @Test
  void rejectsWrongTypesSizesAndIds() {
    Variable table = client.zeros("table", DataType.FLOAT32, 3, 2);
    assertInvalid("has type float32, not int32", () -> table.read(new int[6]));
    assertInvalid("has type float32, not float64", () -> table.add(new double[3]));
    assertInvalid("24 bytes, not 20", () -> table.read(new float[5]));
    assertInvalid("shape", () -> table.assign(new float[7]));
    assertInvalid("3 rows", () -> table.gather(new int[] {3}, new float[2]));
    assertInvalid("ids", () -> table.scatterAdd(new float[1], new float[2]));
    assertInvalid("ids is null", () -> table.step(Optimizer.sgd(1), null, new float[6]));
    assertInvalid("read-only", () -> table.read(directFloats(new float[6]).asReadOnlyBuffer()));
    assertInvalid("not 0", () -> client.variable("empty", new float[0], 2));
    assertInvalid("not 0", () -> client.variable("empty", directFloats(), 2));
    assertInvalid("NUL", () -> client.zeros("table\0other", DataType.FLOAT32, 3, 2));
    assertArrayEquals(new float[6], table.read(new float[6]));
  }

  @Test
  void connectToUnresponsiveServerEndsOnInterruptOrTimeout() throws IOException {
    try (ServerSocket unresponsive = new ServerSocket(0, 8, InetAddress.getByName("127.0.0.1"))) {
      String target = "127.0.0.1:" + unresponsive.getLocalPort();
      Task opener = new Task(() -> new Client(target)).awaitBlockedIn(NativeClient.class, "open");
      opener.thread.interrupt();
      assertFails(Code.CANCELLED, target, opener::join);
      Client.Options shortTimeout = new Client.Options().timeout(Duration.ofMillis(20));
      assertFails(Code.DEADLINE_EXCEEDED, target, () -> new Client(target, shortTimeout));
    }
  }

  @Test
  void restartedServerCausesDataLossUntilReset() {
    try (Server restarted = Fixtures.startServer();
        Client user = new Client(restarted.target())) {
      Variable count = user.variable("count", new int[] {1000});
      restarted.stop();
      restarted.start();
      assertFails(Code.DATA_LOSS, "has restarted", () -> count.read(new int[1]));
      assertFails(Code.DATA_LOSS, "has restarted", () -> user.variable("count", new int[1]));
      user.reset();
      user.variable("count", new int[] {7});
      assertArrayEquals(new int[] {7}, count.read(new int[1]));
    }
  }
}
