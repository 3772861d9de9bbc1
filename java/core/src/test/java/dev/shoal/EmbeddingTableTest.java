package dev.shoal;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.file.Path;
import java.util.List;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class EmbeddingTableTest {
  private static final long[] KEYS = {Long.MIN_VALUE, -1, 7};

  @TempDir Path directory;

  private Server startServer() {
    Server.Options options = new Server.Options().allowDir(directory.toString());
    Server server = Server.fromJson("{\"ps\": [\"127.0.0.1:0\"]}", "ps", 0, options);
    server.start();
    return server;
  }

  @Test
  void twoServersSaveAndOneRestores() {
    try (Server first = startServer();
        Server second = startServer();
        Client client = new Client(List.of(first.target(), second.target()))) {
      assertEquals(2, client.shardCount());
      EmbeddingTable.Options options =
          new EmbeddingTable.Options()
              .type(DataType.FLOAT64)
              .initializer(Initializer.constant(1))
              .admitAfter(2)
              .expireAfter(100);
      EmbeddingTable table = client.embeddingTable("users", 1, options);
      table.assign(new long[] {Long.MIN_VALUE}, new double[] {10});
      table.scatterAdd(KEYS, new double[] {1, 1, 1});
      table.step(Optimizer.sgd(0.5), new long[] {-1}, new double[] {4});
      assertTrue(table.created());
      assertArrayEquals(new double[] {11, -1, 1}, table.gather(KEYS, new double[3]));
      assertThrows(ShoalException.class, () -> table.gather(KEYS, new float[3]));

      Variable weights = client.zeros("weights", DataType.INT64, 1 << 20);
      weights.scatterAdd(new int[] {1_000_000}, new long[] {5});
      assertTrue(weights.created());
      client.save(directory);
    }
    try (Server server = startServer();
        Client client = new Client(server.target())) {
      client.restore(directory);
      EmbeddingTable table = client.embeddingTable("users", 1);
      assertFalse(table.created());
      assertEquals(2, table.countRows());
      assertArrayEquals(new double[] {11, -1, 1}, table.lookup(KEYS, new double[3]));
      Variable weights = client.zeros("weights", DataType.INT64, 1 << 20);
      assertFalse(weights.created());
      assertArrayEquals(new long[] {5}, weights.gather(new int[] {1_000_000}, new long[1]));
    }
  }
}
