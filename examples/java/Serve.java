import dev.shoal.Server;
import dev.shoal.proto.ClusterDef;
import dev.shoal.proto.JobDef;
import dev.shoal.proto.ServerDef;

/**
 * Runs a task server in this JVM until Ctrl-C. TensorFlow can then use it as /job:worker/task:0.
 *
 * <pre>java --enable-native-access=ALL-UNNAMED -cp shoal.jar Serve.java [HOST:PORT]</pre>
 */
public final class Serve {
  private Serve() {}

  static void main(String[] arguments) {
    String address = arguments.length > 0 ? arguments[0] : "localhost:4321";
    ClusterDef cluster =
        ClusterDef.newBuilder()
            .addJob(JobDef.newBuilder().setName("worker").putTasks(0, address))
            .build();
    ServerDef serverDef =
        ServerDef.newBuilder()
            .setCluster(cluster)
            .setJobName("worker")
            .setTaskIndex(0)
            .setProtocol("grpc")
            .build();

    try (Server server = new Server(serverDef.toByteArray())) {
      server.start();
      IO.println("serving at " + server.target());
      server.join();
    }
  }
}
