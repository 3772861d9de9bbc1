package dev.shoal;

import static dev.shoal.Fixtures.assertFails;
import static dev.shoal.Fixtures.assertInvalid;
import static dev.shoal.Fixtures.createServerDef;
import static dev.shoal.Fixtures.getAddress;
import static dev.shoal.Fixtures.newServer;
import static dev.shoal.Fixtures.runInParallel;
import static dev.shoal.Fixtures.startServer;
import static dev.shoal.Fixtures.waitUntil;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import dev.shoal.Fixtures.Task;
import java.lang.ref.WeakReference;
import java.nio.file.Path;
import java.util.Random;
import java.util.concurrent.FutureTask;
import java.util.concurrent.Phaser;
import java.util.concurrent.locks.LockSupport;
import org.junit.jupiter.api.Test;

class ServerTest {
  private static final Server.Options NATIVE = new Server.Options().engine(Server.Engine.NATIVE);

  private static void assertServes(String target) {
    try (Client client = new Client(target)) {
      assertArrayEquals(new int[] {7}, client.variable("v", new int[] {7}).read(new int[1]));
    }
  }

  @Test
  void restartsOnTheSamePortWithNoVariables() {
    try (Server server = new Server(createServerDef("worker", "localhost:0"), NATIVE)) {
      assertEquals(Server.Engine.NATIVE, server.engine());
      server.join();
      server.start();
      server.start();
      String target = server.target();
      try (Client client = new Client(target)) {
        client.variable("v", new int[] {1});
      }
      server.stop();
      server.stop();
      server.start();
      assertEquals(target, server.target());
      assertServes(target);
    }
  }

  @Test
  void acceptsJson() {
    String config =
        "{\"cluster\": {\"ps\": [\"localhost:0\"]}, \"task\": {\"type\": \"ps\", \"index\": 0}}";
    try (Server server = Server.fromJson(config, null, -1, NATIVE)) {
      server.start();
      assertServes(server.target());
    }
    assertInvalid("chief", () -> Server.fromJson(config, "chief", 0, NATIVE));
  }

  @Test
  void stopWakesJoin() {
    try (Server server = startServer()) {
      Task first = new Task(server::join).awaitBlockedIn(NativeServer.class, "join");
      Task second = new Task(server::join).awaitBlockedIn(NativeServer.class, "join");
      server.stop();
      first.join();
      second.join();
    }
  }

  @Test
  void interruptWakesJoinAndLeavesTheServerRunning() {
    try (Server server = startServer()) {
      Task joiner =
          new Task(() -> {
            assertFails(Code.CANCELLED, "interrupted", server::join);
            assertTrue(Thread.currentThread().isInterrupted());
          });
      joiner.awaitBlockedIn(NativeServer.class, "join").thread.interrupt();
      joiner.join();
      assertServes(server.target());
    }
  }

  @Test
  void exceptionInTheInterruptCheckCancelsJoin() throws Exception {
    try (Server server = startServer()) {
      FutureTask<Void> join =
          new FutureTask<>(() -> assertFails(Code.CANCELLED, "interrupted", server::join), null);
      new Thread(join) {
        @Override
        public boolean isInterrupted() {
          throw new UnsupportedOperationException("isInterrupted");
        }
      }.start();
      join.get();
    }
  }

  @Test
  void closeWakesJoinAndLaterCallsThrow() {
    Server server = startServer();
    Task joiner = new Task(server::join).awaitBlockedIn(NativeServer.class, "join");
    Thread.currentThread().interrupt();
    server.close();
    assertTrue(Thread.interrupted());
    joiner.join();
    server.close();
    assertThrows(IllegalStateException.class, server::start);
    assertThrows(IllegalStateException.class, server::stop);
    assertThrows(IllegalStateException.class, server::join);
    assertThrows(IllegalStateException.class, server::target);
    assertThrows(IllegalStateException.class, server::engine);
  }

  @Test
  void startStopJoinAndCloseMayRace() {
    runLifecycleRace(150);
  }

  static void runLifecycleRace(int roundCount) {
    for (int round = 0; round < roundCount; round++) {
      Server server = newServer();
      Runnable[] calls = {
        server::start, server::start, server::stop, server::join, server::join, server::target
      };
      Phaser startBarrier = new Phaser(calls.length + 2);
      int pauseCount = new Random(round).nextInt(20);
      runInParallel(
          calls.length + 2,
          index -> {
            startBarrier.arriveAndAwaitAdvance();
            if (index < calls.length) {
              assertThrows(IllegalStateException.class, () -> repeatUntilException(calls[index]));
              return;
            }
            for (int i = 0; i < pauseCount; i++) {
              LockSupport.parkNanos(1);
            }
            server.close();
            assertThrows(IllegalStateException.class, server::start);
          });
    }
  }

  private static void repeatUntilException(Runnable call) {
    while (true) {
      call.run();
      LockSupport.parkNanos(1);
    }
  }

  @Test
  void startCanBeRetriedAfterThePortIsFreed() {
    Server first = startServer();
    String address = getAddress(first);
    try (Server second = new Server(createServerDef("ps", address))) {
      String port = address.substring(address.indexOf(':'));
      assertTrue(assertThrows(ShoalException.class, second::start).getMessage().contains(port));
      first.close();
      second.start();
      assertServes(address);
    }
  }

  @Test
  void runningServerOutlivesItsLastReference() {
    Server server = startServer();
    String target = server.target();
    WeakReference<Server> reference = new WeakReference<>(server);
    server = null;
    waitUntil(() -> {
      System.gc();
      newServer().close();
      return reference.get() == null;
    });
    assertServes(target);
  }

  @Test
  void rejectsInvalidDefinitionsAndOptions() {
    byte[] validServerDef = createServerDef("ps", "localhost:0");
    assertInvalid("serverDef is null", () -> new Server(null));
    assertInvalid("", () -> new Server(new byte[0]));
    assertInvalid("ServerDef", () -> new Server(new byte[] {-1, -1, -1}));
    assertInvalid(
        "h\u00f4te \ud83d\udc1f",
        () -> new Server(createServerDef("ps", "h\u00f4te \ud83d\udc1f")));
    assertInvalid(
        "10.0.0.0/99",
        () ->
            new Server(
                validServerDef, new Server.Options().allow("127.0.0.0/8").allow("10.0.0.0/99")));
    assertInvalid("NUL", () -> new Server(validServerDef, new Server.Options().allowDir("/a\0/b")));
    Server.Options unknownUser = new Server.Options().allowUser("root").allowUser("no-such-user");
    assertInvalid("no-such-user", () -> new Server(validServerDef, unknownUser));
    assertInvalid(
        "no-such-user", () -> Server.fromJson("{\"ps\": [\"localhost:0\"]}", "ps", 0, unknownUser));
    Server.Options missingLibrary =
        new Server.Options().engine(Server.Engine.TENSORFLOW).libtensorflow(Path.of("/no/such.so"));
    assertFails(
        Code.NOT_FOUND,
        "/no/such.so",
        () -> {
          try (Server server = new Server(validServerDef, missingLibrary)) {
            server.start();
          }
        });
  }
}
