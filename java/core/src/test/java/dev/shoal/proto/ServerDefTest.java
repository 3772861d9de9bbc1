package dev.shoal.proto;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;

import dev.shoal.Client;
import dev.shoal.Server;
import java.util.Random;
import org.junit.jupiter.api.Test;

class ServerDefTest {
  private static final int[] NUMBERS = {0, 1, 127, 128, 65535, Integer.MAX_VALUE, -1};
  private static final String[] STRINGS = {"", "ps", "h\u00f4te \ud83d\udc1f:1", "\0".repeat(200)};

  @Test
  void serializationMatchesTensorFlow() {
    Random random = new Random(7);
    for (int round = 0; round < 300; round++) {
      ClusterDef.Builder shoalCluster = ClusterDef.newBuilder();
      org.tensorflow.proto.ClusterDef.Builder tensorflowCluster =
          org.tensorflow.proto.ClusterDef.newBuilder();
      for (int jobs = random.nextInt(4); jobs > 0; jobs--) {
        JobDef.Builder job = JobDef.newBuilder().setName(pickString(random));
        for (int tasks = random.nextInt(5); tasks > 0; tasks--) {
          job.putTasks(pickNumber(random), pickString(random));
        }
        JobDef built = job.build();
        shoalCluster.addJob(built.toBuilder());
        tensorflowCluster.addJobBuilder().setName(built.getName()).putAllTasks(built.getTasksMap());
      }
      ServerDef definition =
          ServerDef.newBuilder()
              .setCluster(shoalCluster)
              .setJobName(pickString(random))
              .setTaskIndex(pickNumber(random))
              .setProtocol(pickString(random))
              .setPort(pickNumber(random))
              .build();
      byte[] expected =
          org.tensorflow.proto.ServerDef.newBuilder()
              .setCluster(tensorflowCluster)
              .setJobName(definition.getJobName())
              .setTaskIndex(definition.getTaskIndex())
              .setProtocol(definition.getProtocol())
              .setPort(definition.getPort())
              .build()
              .toByteArray();
      assertArrayEquals(expected, definition.toByteArray(), definition.toString());
      assertEquals(definition, definition.toBuilder().build());
    }
  }

  @Test
  void messageDoesNotChangeWithItsBuilder() {
    JobDef.Builder builder = JobDef.newBuilder().putTasks(0, "a:1");
    JobDef before = builder.build();
    assertNotEquals(before, builder.putTasks(1, "b:1").build());
    assertEquals(1, before.getTasksMap().size());
  }

  @Test
  void serverAcceptsTensorFlowsServerDef() {
    org.tensorflow.proto.ServerDef.Builder definition =
        org.tensorflow.proto.ServerDef.newBuilder()
            .setJobName("ps")
            .setTaskIndex(3)
            .setProtocol("grpc");
    definition
        .getClusterBuilder()
        .addJobBuilder()
        .setName("ps")
        .putTasks(0, "localhost:1")
        .putTasks(3, "localhost:0");
    definition
        .getDefaultSessionConfigBuilder()
        .setIntraOpParallelismThreads(1)
        .putDeviceCount("GPU", 0);
    try (Server server = new Server(definition.build().toByteArray())) {
      server.start();
      try (Client client = new Client(server.target())) {
        assertArrayEquals(new long[] {5}, client.variable("v", new long[] {5}).read(new long[1]));
      }
    }
  }

  private static int pickNumber(Random random) {
    return NUMBERS[random.nextInt(NUMBERS.length)];
  }

  private static String pickString(Random random) {
    return STRINGS[random.nextInt(STRINGS.length)];
  }
}
