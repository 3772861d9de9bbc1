import dev.shoal.Group;
import dev.shoal.Server;
import dev.shoal.proto.ClusterDef;
import dev.shoal.proto.JobDef;
import dev.shoal.proto.ServerDef;
import java.io.BufferedReader;
import java.io.IOException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/**
 * Compares Java with C in interleaved runs: {@code Compare BIN_DIRECTORY TEMPORARY_DIRECTORY
 * COUNT...}. Each COUNT is a number of floats.
 */
final class Compare {
  private static final int ROUND_COUNT = 3;
  private static final int START_COUNT = 51;
  private static final Pattern RESULT_LINE = Pattern.compile("([a-z]+-[a-z]+ \\d+) (\\S+)$");

  private final Map<String, Double> bestUs = new HashMap<>();
  private final List<String> counts;

  private Compare(List<String> counts) {
    this.counts = counts;
  }

  static void main(String[] arguments) throws IOException, InterruptedException {
    measureStartup();

    String binDirectory = arguments[0];
    String java = System.getProperty("java.home") + "/bin/java";
    List<List<String>> programs =
        List.of(
            List.of(binDirectory + "/bench_java_baseline"),
            List.of(
                java,
                "--enable-native-access=ALL-UNNAMED",
                "-cp",
                System.getProperty("java.class.path"),
                "BenchmarkCases"));
    Compare compare = new Compare(List.of(arguments).subList(2, arguments.length));
    try (Server server = new Server(createServerDef("ps"))) {
      server.start();
      for (int runIndex = 0; runIndex < ROUND_COUNT * programs.size(); runIndex++) {
        List<String> program = programs.get(runIndex % programs.size());
        compare.run(
            program,
            "group",
            binDirectory + "/shoal",
            "run",
            "-n",
            "2",
            "--dir",
            arguments[1] + "/" + runIndex,
            "--");
        compare.run(program, server.target());
      }
    }
    compare.printTables();
  }

  private static byte[] createServerDef(String job) {
    JobDef.Builder tasks = JobDef.newBuilder().setName(job).putTasks(0, "localhost:0");
    return ServerDef.newBuilder()
        .setCluster(ClusterDef.newBuilder().addJob(tasks))
        .setJobName(job)
        .setProtocol("grpc")
        .build()
        .toByteArray();
  }

  private static void measureStartup() {
    long startNs = System.nanoTime();
    new Group().close();
    System.out.printf("Loading the library: %.1f ms%n", (System.nanoTime() - startNs) * 1e-6);
    measureStartup("ps", START_COUNT);
    measureStartup("worker", 5); // Uses the tensorflow engine if libtensorflow is found.
  }

  private static void measureStartup(String job, int count) {
    byte[] definition = createServerDef(job);
    double[] timesMs = new double[count];
    Server.Engine engine = null;
    for (int i = 0; i < count; i++) {
      long startNs = System.nanoTime();
      try (Server server = new Server(definition)) {
        server.start();
        timesMs[i] = (System.nanoTime() - startNs) * 1e-6;
        engine = server.engine();
      }
    }
    double firstMs = timesMs[0];
    Arrays.sort(timesMs);
    System.out.printf(
        "Creating and starting a %s (%s engine): %.2f ms the first time, median %.2f ms%n",
        job, engine, firstMs, timesMs[count / 2]);
  }

  private void run(List<String> program, String mode, String... launcher)
      throws IOException, InterruptedException {
    List<String> command = new ArrayList<>(List.of(launcher));
    command.addAll(program);
    command.add(mode);
    command.addAll(counts);
    Process process = new ProcessBuilder(command).redirectErrorStream(true).start();
    StringBuilder otherOutput = new StringBuilder();
    try (BufferedReader output = process.inputReader()) {
      for (String line = output.readLine(); line != null; line = output.readLine()) {
        Matcher result = RESULT_LINE.matcher(line);
        if (result.find()) {
          bestUs.merge(result.group(1), Double.parseDouble(result.group(2)) * 1e6, Math::min);
        } else {
          otherOutput.append('\n').append(line);
        }
      }
    }
    if (process.waitFor() != 0) {
      throw new IOException(command + " failed:" + otherOutput);
    }
  }

  private void printTables() {
    System.out.println(
        "\n| Allreduce of floats, us | C | Direct | Direct minus C | C and two copies | Array | Ratio |");
    System.out.println("|---|---|---|---|---|---|---|");
    for (String count : counts) {
      double c = bestUs.get("c-allreduce " + count);
      double direct = bestUs.get("direct-allreduce " + count);
      double baselineWithCopies = c + bestUs.get("c-copies " + count);
      double array = bestUs.get("array-allreduce " + count);
      System.out.printf(
          "| %s | %.2f | %.2f | %+.2f | %.2f | %.2f | %.2f |%n",
          count, c, direct, direct - c, baselineWithCopies, array, array / baselineWithCopies);
    }
    System.out.println(
        "\n| Client, floats, us | Read: C | Direct | Array | Add: C | Direct | Array |");
    System.out.println("|---|---|---|---|---|---|---|");
    for (String count : counts) {
      System.out.print("| " + count + " |");
      for (String caseName :
          "c-read direct-read array-read c-add direct-add array-add".split(" ")) {
        System.out.printf(" %.1f |", bestUs.get(caseName + " " + count));
      }
      System.out.println();
    }
  }
}
