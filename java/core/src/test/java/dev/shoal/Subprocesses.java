package dev.shoal;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;

/** Starts child processes for the tests. */
final class Subprocesses {
  static final String JAVA = System.getProperty("java.home") + "/bin/java";
  static final String CLASS_PATH = System.getProperty("java.class.path");

  private Subprocesses() {}

  /** Returns the command line of a JVM with this one's class path. */
  static List<String> createJavaCommand(String... arguments) {
    List<String> command = new ArrayList<>();
    command.add(JAVA);
    command.addAll(
        List.of(
            "--enable-native-access=ALL-UNNAMED", "-XX:TieredStopAtLevel=1", "-cp", CLASS_PATH));
    command.addAll(List.of(arguments));
    return command;
  }

  /**
   * Runs {@code program}, asserts that it exits with status 0, and returns its stdout and stderr.
   */
  static String run(ProcessBuilder program) throws IOException, InterruptedException {
    Path log = Files.createTempFile("shoal-test", ".log");
    Process process = program.redirectErrorStream(true).redirectOutput(log.toFile()).start();
    try {
      int status = process.waitFor();
      String output = new String(Files.readAllBytes(log), UTF_8);
      assertEquals(0, status, output);

      return output;
    } finally {
      process.destroy();
      Files.delete(log);
    }
  }
}
