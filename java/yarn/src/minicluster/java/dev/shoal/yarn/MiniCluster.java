package dev.shoal.yarn;

import java.io.IOException;
import java.io.OutputStream;
import java.lang.reflect.Field;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.exceptions.YarnException;
import org.apache.hadoop.yarn.server.MiniYARNCluster;
import org.apache.hadoop.yarn.server.resourcemanager.ResourceManager;

/**
 * A ResourceManager and two NodeManagers on loopback, set up by the minicluster.xml on the class
 * path. It writes conf/yarn-site.xml for clients, prints "ready", and runs until end of file on
 * stdin.
 */
public final class MiniCluster {
  private static final int NODE_COUNT = 2;
  private static final long START_TIMEOUT_MS = 120_000;

  private MiniCluster() {}

  /** Writes its files to the current directory. */
  static void main() {
    Configuration conf = new YarnConfiguration();
    System.setProperty(AdminServer.HTTPS_POLICY_PROPERTY, "NONE");
    Configuration.addDefaultResource("https-policy.xml");
    conf.addResource("minicluster.xml");
    int status = 0;
    try (MiniYARNCluster cluster = new MiniYARNCluster("cluster", NODE_COUNT, 1, 1)) {
      cluster.init(conf);
      cluster.start();
      if (!cluster.waitForNodeManagersToConnect(START_TIMEOUT_MS)) {
        throw new IOException(
            "the NodeManagers did not connect within " + START_TIMEOUT_MS + " ms");
      }
      clearCachedProxyAddress(cluster.getResourceManager());
      writeSiteFile(cluster.getConfig(), AdminServer.start(cluster));
      System.out.println("ready");
      System.in.transferTo(OutputStream.nullOutputStream());
    } catch (IOException
        | YarnException
        | InterruptedException
        | ReflectiveOperationException
        | RuntimeException
        | LinkageError e) {
      e.printStackTrace();
      status = 1;
    }
    System.exit(status);
  }

  /** The address was cached while its port was still 0, which would break tracking URLs. */
  private static void clearCachedProxyAddress(ResourceManager manager)
      throws ReflectiveOperationException {
    Field address = manager.getRMContext().getClass().getDeclaredField("proxyHostAndPort");
    address.setAccessible(true);
    address.set(manager.getRMContext(), null);
  }

  /** Writes the clients' configuration, which has only addresses and the staging directory. */
  private static void writeSiteFile(Configuration clusterConf, String adminUrl) throws IOException {
    Configuration site = new Configuration(false);
    for (Map.Entry<String, String> entry : clusterConf) {
      if (entry.getKey().matches("yarn\\.resourcemanager\\..*address")) {
        site.set(entry.getKey(), clusterConf.get(entry.getKey()));
      }
    }
    site.set("shoal.yarn.staging-dir", Path.of("staging").toAbsolutePath().toString());
    site.set("shoal.minicluster.admin-url", adminUrl);
    Path file = Path.of("conf", "yarn-site.xml");
    Files.createDirectories(file.getParent());
    try (OutputStream out = Files.newOutputStream(file)) {
      site.writeXml(out);
    }
  }
}
