package dev.shoal.yarn;

import static java.net.HttpURLConnection.HTTP_OK;
import static java.nio.charset.StandardCharsets.UTF_8;

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.io.OutputStream;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.util.Map;
import java.util.Set;
import org.apache.hadoop.yarn.api.records.ApplicationAttemptId;
import org.apache.hadoop.yarn.api.records.ApplicationId;
import org.apache.hadoop.yarn.api.records.ApplicationReport;
import org.apache.hadoop.yarn.api.records.ApplicationResourceUsageReport;
import org.apache.hadoop.yarn.api.records.ContainerId;
import org.apache.hadoop.yarn.api.records.NodeId;
import org.apache.hadoop.yarn.api.records.NodeLabel;
import org.apache.hadoop.yarn.client.api.YarnClient;
import org.apache.hadoop.yarn.exceptions.YarnException;
import org.apache.hadoop.yarn.server.MiniYARNCluster;
import org.apache.hadoop.yarn.server.resourcemanager.ResourceManager;
import org.apache.hadoop.yarn.server.resourcemanager.nodelabels.RMNodeLabelsManager;
import org.apache.hadoop.yarn.server.resourcemanager.rmcontainer.RMContainer;
import org.apache.hadoop.yarn.server.resourcemanager.rmnode.RMNodeEvent;
import org.apache.hadoop.yarn.server.resourcemanager.rmnode.RMNodeEventType;
import org.apache.hadoop.yarn.server.resourcemanager.scheduler.capacity.CapacityScheduler;

/**
 * An HTTP endpoint, /ACTION/ID, with which tests query the ResourceManager and inject preemptions
 * and node failures. Hadoop's REST API does not work in a JVM that also runs NodeManagers.
 */
final class AdminServer {
  static final String HTTPS_POLICY_PROPERTY = "shoal.https-policy";

  private final ResourceManager manager;
  private final YarnClient yarn = YarnClient.createYarnClient();
  private MockNode mockNode;

  private AdminServer(MiniYARNCluster cluster) {
    manager = cluster.getResourceManager();
    yarn.init(cluster.getConfig());
    yarn.start();
  }

  /** Starts a server on a free loopback port, and returns its URL. */
  static String start(MiniYARNCluster cluster) throws IOException {
    HttpServer server =
        HttpServer.create(new InetSocketAddress(InetAddress.getLoopbackAddress(), 0), 0);
    server.createContext("/", new AdminServer(cluster)::handleRequest);
    server.start();
    return "http://localhost:" + server.getAddress().getPort();
  }

  private void handleRequest(HttpExchange exchange) throws IOException {
    String[] path = exchange.getRequestURI().getPath().split("/");
    String response = "";
    try {
      switch (path[1]) {
        case "report" ->
            response = formatReport(yarn.getApplicationReport(ApplicationId.fromString(path[2])));
        case "kill" -> yarn.killApplication(ApplicationId.fromString(path[2]));
        case "move-to-default-queue" ->
            yarn.moveApplicationAcrossQueues(ApplicationId.fromString(path[2]), "default");
        case "blacklist" -> response = formatBlacklist(ApplicationId.fromString(path[2]));
        case "set-https-policy" -> System.setProperty(HTTPS_POLICY_PROPERTY, path[2]);
        case "add-mock-node" -> mockNode = new MockNode(manager, Integer.parseInt(path[2]));
        case "remove-mock-node" -> mockNode.unregister();
        case "decommission" -> injectNodeEvent(path[2], RMNodeEventType.GRACEFUL_DECOMMISSION);
        case "recommission" -> injectNodeEvent(path[2], RMNodeEventType.RECOMMISSION);
        default -> injectEvent(path[1], ContainerId.fromString(path[2]));
      }
    } catch (YarnException e) {
      throw new IOException(e);
    }
    exchange.sendResponseHeaders(HTTP_OK, 0);
    try (OutputStream out = exchange.getResponseBody()) {
      out.write(response.getBytes(UTF_8));
    }
  }

  private String formatBlacklist(ApplicationId id) throws IOException, YarnException {
    CapacityScheduler scheduler = (CapacityScheduler) manager.getResourceScheduler();
    ApplicationAttemptId attempt = yarn.getApplicationReport(id).getCurrentApplicationAttemptId();
    return String.join(" ", scheduler.getApplicationAttempt(attempt).getBlacklistedNodes());
  }

  private void injectNodeEvent(String node, RMNodeEventType type) {
    RMNodeEvent event = new RMNodeEvent(NodeId.fromString(node), type);
    manager.getRMContext().getDispatcher().getEventHandler().handle(event);
  }

  private String formatReport(ApplicationReport report) {
    var submission =
        manager
            .getRMContext()
            .getRMApps()
            .get(report.getApplicationId())
            .getApplicationSubmissionContext();
    ApplicationResourceUsageReport usage = report.getApplicationResourceUsageReport();
    ApplicationAttemptId attempt = report.getCurrentApplicationAttemptId();
    return String.join(
        "\n",
        "name=" + report.getName(),
        "tags=" + String.join(",", report.getApplicationTags()),
        "status=" + report.getFinalApplicationStatus(),
        "url=" + report.getTrackingUrl(),
        "failure-validity-ms=" + submission.getAttemptFailuresValidityInterval(),
        "master-label=" + report.getAmNodeLabelExpression(),
        "master=" + ContainerId.newContainerId(attempt, 1),
        "containers=" + usage.getNumUsedContainers(),
        "resources=" + usage.getUsedResources(),
        "diagnostics=" + report.getDiagnostics().replace('\n', ' '));
  }

  private void injectEvent(String action, ContainerId id) throws IOException {
    CapacityScheduler scheduler = (CapacityScheduler) manager.getResourceScheduler();
    RMContainer container = scheduler.getRMContainer(id);
    NodeId node = container.getAllocatedNode();
    switch (action) {
      case "warn" -> scheduler.markContainerForPreemption(id.getApplicationAttemptId(), container);
      case "preempt" -> scheduler.markContainerForKillable(container);
      case "lose-node" -> injectNodeEvent(node.toString(), RMNodeEventType.EXPIRE);
      case "label-node" -> {
        RMNodeLabelsManager labels = manager.getRMContext().getNodeLabelManager();
        labels.addToCluserNodeLabels(Set.of(NodeLabel.newInstance("fast")));
        labels.addLabelsToNode(Map.of(node, Set.of("fast")));
      }
      default -> throw new IllegalArgumentException("unknown action: " + action);
    }
  }
}
