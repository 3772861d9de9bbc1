import dev.shoal.Client;
import dev.shoal.Group;
import dev.shoal.Server;

/** The job that every package must run: see ../installs.py. */
public final class Job {
  private Job() {}

  static void main() {
    try (Group group = new Group();
        Server server =
            Server.fromJson("{\"ps\": [\"127.0.0.1:0\"]}", "ps", 0, new Server.Options())) {
      group.barrier();
      if (group.member() == 2) {
        Runtime.getRuntime().halt(1);
      }
      long[] total = {group.member() + 20};
      group.allreduce(total);
      server.start();
      try (Client client = new Client(server.target())) {
        long storedTotal = client.variable("total", total).read(new long[1])[0];
        System.out.println("total " + storedTotal + " of " + group.size());
      }
    }
  }
}
