package dev.shoal.yarn;

import static java.util.concurrent.TimeUnit.SECONDS;

import java.io.IOException;
import java.util.ArrayDeque;
import java.util.Collections;
import java.util.Deque;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.ThreadPoolExecutor;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.yarn.api.records.Container;
import org.apache.hadoop.yarn.api.records.LocalResource;
import org.apache.hadoop.yarn.api.records.NodeId;
import org.apache.hadoop.yarn.client.api.NMClient;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.exceptions.YarnException;

/**
 * Starts agents in allocated containers, asynchronously. Each node has a queue and occupies at most
 * one thread, so an unresponsive NodeManager delays only its own containers.
 */
final class ContainerStarter {
  private static final int THREAD_COUNT_MAX = 32;
  private static final long THREAD_IDLE_TIMEOUT_SECONDS = 10;
  private static final long CONNECT_TIMEOUT_MS = 3000;
  private static final long CONNECT_RETRY_INTERVAL_MS = 1000;

  private final NMClient nodeClient = NMClient.createNMClient();
  private final ThreadPoolExecutor executor =
      new ThreadPoolExecutor(
          THREAD_COUNT_MAX,
          THREAD_COUNT_MAX,
          THREAD_IDLE_TIMEOUT_SECONDS,
          SECONDS,
          new LinkedBlockingQueue<>());

  /** A node has an entry while a task for it is in {@code executor}. Guarded by this object. */
  private final Map<NodeId, Deque<Container>> queues = new HashMap<>();

  private final LauncherChannel launcher;
  private final Map<String, LocalResource> resources;
  private final String driver;

  ContainerStarter(
      Configuration conf,
      LauncherChannel launcher,
      Map<String, LocalResource> resources,
      String driver) {
    this.launcher = launcher;
    this.resources = resources;
    this.driver = driver;
    executor.allowCoreThreadTimeOut(true);

    // By default Hadoop retries for minutes. A container on another node is available sooner.
    Configuration nodeConf = new YarnConfiguration(conf);
    Settings.overrideDefault(
        nodeConf, YarnConfiguration.CLIENT_NM_CONNECT_MAX_WAIT_MS, CONNECT_TIMEOUT_MS);
    Settings.overrideDefault(
        nodeConf, YarnConfiguration.CLIENT_NM_CONNECT_RETRY_INTERVAL_MS, CONNECT_RETRY_INTERVAL_MS);
    Settings.disableIpcRetries(nodeConf);
    nodeClient.init(nodeConf);
    nodeClient.start();
  }

  /** Queues {@code container}. A failure is reported to the launcher as "start-failed". */
  synchronized void enqueueContainer(Container container) {
    NodeId node = container.getNodeId();
    if (!queues.containsKey(node)) {
      queues.put(node, new ArrayDeque<>());
      executor.execute(() -> drainQueue(node));
    }
    queues.get(node).add(container);
  }

  /** Returns the next container of {@code node}, or removes its empty queue and returns null. */
  private synchronized Container dequeueContainer(NodeId node) {
    Container container = queues.get(node).poll();
    if (container == null) {
      queues.remove(node);
    }
    return container;
  }

  private void drainQueue(NodeId node) {
    for (Container next = dequeueContainer(node); next != null; next = dequeueContainer(node)) {
      try {
        startContainer(next);
      } catch (YarnException | RuntimeException | LinkageError e) {
        reportFailure(next, e);
      } catch (IOException e) {
        // The node is unreachable, so each queued container would wait for the same timeout.
        for (Container failed = next; failed != null; failed = dequeueContainer(node)) {
          reportFailure(failed, e);
        }
        return;
      }
    }
  }

  private void startContainer(Container container) throws IOException, YarnException {
    nodeClient.startContainer(
        container,
        ContainerLaunch.createContext(
            "yarn-agent " + container.getPriority().getPriority(),
            resources,
            Collections.singletonMap("SHOAL_DRIVER", driver),
            UserGroupInformation.getCurrentUser().getCredentials()));
  }

  private void reportFailure(Container container, Throwable failure) {
    launcher.sendLine("start-failed", container.getId(), LauncherChannel.describeFailure(failure));
  }
}
