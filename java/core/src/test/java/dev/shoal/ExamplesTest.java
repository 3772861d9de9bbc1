package dev.shoal;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.BufferedReader;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import javax.tools.ToolProvider;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class ExamplesTest {
  @TempDir static Path directory;

  @BeforeAll
  static void compileExamples() {
    String examples = System.getProperty("shoal.root") + "/examples/java/";
    assertEquals(
        0,
        ToolProvider.getSystemJavaCompiler()
            .run(
                null,
                null,
                null,
                "-Xlint:all,-path",
                "-Werror",
                "-proc:none",
                "-cp",
                Subprocesses.CLASS_PATH,
                "-d",
                directory.toString(),
                examples + "Serve.java",
                examples + "Allreduce.java"));
  }

  private static List<String> createExampleCommand(String name) {
    return Subprocesses.createJavaCommand("-cp", directory + ":" + Subprocesses.CLASS_PATH, name);
  }

  @Test
  void allreduceExampleConvergesAsAJob() throws Exception {
    List<String> command =
        new ArrayList<>(
            List.of(
                System.getProperty("shoal.command"),
                "run",
                "-n",
                "3",
                "--dir",
                directory + "/job",
                "--"));
    command.addAll(createExampleCommand("Allreduce"));
    String output = Subprocesses.run(new ProcessBuilder(command));
    assertTrue(output.contains("3 members found y = 3.0 x + 2.0"), output);
  }

  @Test
  void serveExampleRunsUntilSigterm() throws Exception {
    ProcessBuilder program = new ProcessBuilder(createExampleCommand("Serve"));
    program.command().add("localhost:0");
    // Without TensorFlow the server uses the native engine, which starts immediately.
    program.environment().clear();
    program.environment().put("PATH", directory.toString());
    Process process = program.redirectError(ProcessBuilder.Redirect.INHERIT).start();
    try (BufferedReader output = process.inputReader();
        Client client = new Client(output.readLine().substring("serving at ".length()))) {
      assertEquals(7, client.variable("v", new int[] {7}).read(new int[1])[0]);
    } finally {
      process.destroy();
    }
    assertEquals(128 + 15, process.waitFor());
  }
}
