import dev.shoal.Client;
import dev.shoal.Group;
import dev.shoal.Op;
import dev.shoal.Variable;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.Arrays;
import java.util.function.Consumer;
import java.util.function.IntConsumer;

/** The Java version of baseline.c: {@code BenchmarkCases group|TARGET COUNT...}. */
final class BenchmarkCases {
  private static final int BATCH_COUNT = 5;
  private static final int WARM_UP_COUNT = 8;

  private final boolean isGroup;
  private final Runnable awaitCompletion;
  private boolean isPrinting;

  private BenchmarkCases(boolean isGroup, Runnable awaitCompletion) {
    this.isGroup = isGroup;
    this.awaitCompletion = awaitCompletion;
  }

  static void main(String[] arguments) {
    int[] counts = Arrays.stream(arguments).skip(1).mapToInt(Integer::parseInt).toArray();
    if (arguments[0].equals("group")) {
      try (Group group = new Group()) {
        BenchmarkCases cases = new BenchmarkCases(true, group::barrier);
        cases.run(
            counts,
            group.rank() == 0,
            count -> cases.measure("allreduce", count, data -> group.allreduce(data, Op.AVG)));
      }
      return;
    }
    try (Client client = new Client(arguments[0])) {
      BenchmarkCases cases = new BenchmarkCases(false, client::flush);
      cases.run(
          counts,
          true,
          count -> {
            Variable variable = client.variable(Integer.toString(count), new float[count]);
            cases.measure("read", count, variable::read);
            cases.measure("add", count, variable::add);
          });
    }
  }

  private void run(int[] counts, boolean shouldPrint, IntConsumer runCases) {
    // Warm-up for the JIT compiler.
    for (int i = 0; i < (isGroup ? WARM_UP_COUNT : WARM_UP_COUNT / 2); i++) {
      runCases.accept(1);
    }
    isPrinting = shouldPrint;
    Arrays.stream(counts).forEach(runCases);
  }

  private void measure(String name, int count, Consumer<Object> call) {
    float[] array = new float[count];
    Arrays.fill(array, 1);
    ByteBuffer bytes = ByteBuffer.allocateDirect(Float.BYTES * count);
    Object direct = bytes.order(ByteOrder.nativeOrder()).asFloatBuffer().put(array).flip();
    measure("direct-" + name, count, () -> call.accept(direct));
    measure("array-" + name, count, () -> call.accept(array));
  }

  private void measure(String name, int count, Runnable call) {
    int repeatCount = 1 + (isGroup ? 20_000_000 / (count + 2000) : 10_000_000 / (count + 20_000));
    long bestNs = Long.MAX_VALUE;
    for (int batch = 0; batch < BATCH_COUNT; batch++) {
      long startNs = System.nanoTime();
      for (int i = 0; i < repeatCount; i++) {
        call.run();
      }
      awaitCompletion.run();
      bestNs = Math.min(bestNs, System.nanoTime() - startNs);
    }
    if (isPrinting) {
      System.out.println(name + " " + count + " " + bestNs * 1e-9 / repeatCount);
    }
  }
}
