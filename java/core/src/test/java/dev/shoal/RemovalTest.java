package dev.shoal;

import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class RemovalTest {
  /** Member 1 fails, and member 0 finishes once the replacement has opened the FIFO. */
  static final class Worker {
    static void main(String[] arguments) throws IOException {
      Path fifo = Path.of(arguments[0]);
      if (!System.getenv("TORCHELASTIC_RESTART_COUNT").equals("0")) {
        Files.newOutputStream(fifo).close();
      }
      try (Group group = new Group()) {
        group.sync();
        if (group.member() == 1) {
          Runtime.getRuntime().halt(1);
        }
        group.barrier();
        group.barrier();
        Files.newInputStream(fifo).close();
      }
    }
  }

  @Test
  void cancelledReplacementPrintsNoStackTrace(@TempDir Path directory) throws Exception {
    String fifo = directory + "/restarted";
    Subprocesses.run(new ProcessBuilder("mkfifo", fifo));
    List<String> command =
        new ArrayList<>(
            List.of(
                System.getProperty("shoal.command"),
                "run",
                "-n1:2",
                "--dir",
                directory + "/job",
                "--"));
    command.addAll(Subprocesses.createJavaCommand(Worker.class.getName(), fifo));
    String output = Subprocesses.run(new ProcessBuilder(command));
    assertTrue(output.contains("this task is no longer needed"), output);
    assertFalse(output.contains("at dev.shoal"), output);
  }
}
