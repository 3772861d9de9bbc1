package dev.shoal;

import static dev.shoal.Fixtures.createServerDef;
import static dev.shoal.Fixtures.getAddress;
import static dev.shoal.Fixtures.startServer;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.file.Path;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/** Requires a python3 with TensorFlow on PATH. The servers use its libtensorflow. */
@Tag("tensorflow")
class TensorFlowTest {
  @Test
  void stockClientUsesBothEnginesInThisJvm() throws Exception {
    try (Server ps = startServer();
        Server worker = new Server(createServerDef("worker", "localhost:0"))) {
      // The engine's process must outlive the thread that started it, such as a pool thread.
      Fixtures.Task starter = new Fixtures.Task(worker::start);
      starter.join();
      starter.thread.join();
      assertEquals(Server.Engine.NATIVE, ps.engine());
      assertEquals(Server.Engine.TENSORFLOW, worker.engine());

      String script = Path.of(getClass().getResource("use_cluster.py").toURI()).toString();
      String output =
          Subprocesses.run(
              new ProcessBuilder("python3", script, getAddress(ps), getAddress(worker)));
      assertTrue(output.contains("determinant 216"), output);

      try (Client client = new Client(worker.target())) {
        Variable counter = client.variable("counter", new long[] {1});
        counter.add(new long[] {2});
        assertEquals(3, counter.read(new long[1])[0]);
      }
      Fixtures.Task joiner =
          new Fixtures.Task(worker::join).awaitBlockedIn(NativeServer.class, "join");
      worker.stop();
      joiner.join();
    }
  }
}
