package dev.shoal.yarn;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.SECONDS;

import java.io.File;
import java.io.IOException;
import java.nio.file.Paths;
import java.util.ArrayDeque;
import java.util.Arrays;
import java.util.Deque;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.LinkedBlockingQueue;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.yarn.api.protocolrecords.AllocateResponse;
import org.apache.hadoop.yarn.api.records.Container;
import org.apache.hadoop.yarn.api.records.ContainerId;
import org.apache.hadoop.yarn.api.records.ContainerStatus;
import org.apache.hadoop.yarn.api.records.FinalApplicationStatus;
import org.apache.hadoop.yarn.api.records.NodeId;
import org.apache.hadoop.yarn.api.records.NodeReport;
import org.apache.hadoop.yarn.api.records.NodeState;
import org.apache.hadoop.yarn.api.records.PreemptionContainer;
import org.apache.hadoop.yarn.api.records.PreemptionMessage;
import org.apache.hadoop.yarn.api.records.Priority;
import org.apache.hadoop.yarn.client.api.AMRMClient;
import org.apache.hadoop.yarn.client.api.AMRMClient.ContainerRequest;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.exceptions.ApplicationAttemptNotFoundException;
import org.apache.hadoop.yarn.exceptions.YarnException;

/**
 * Makes YARN calls on behalf of the driver, its parent process in the ApplicationMaster's
 * container. The YARN backend in src/launch documents the line protocol between them.
 *
 * <p>Roles are numbered, and a role's number is the priority of its requests. YARN rounds container
 * sizes, so only the priority identifies the role of an allocated container.
 */
final class ApplicationMaster {
  private static final long HEARTBEAT_INTERVAL_MS = 1000;
  private static final long FAST_HEARTBEAT_INTERVAL_MS = 25;
  private static final long FAST_HEARTBEAT_DURATION_NS = SECONDS.toNanos(3);

  private final BlockingQueue<String> commands = new LinkedBlockingQueue<>();
  private final CompletableFuture<RecordWriter> recordWriter = new CompletableFuture<>();
  private final LauncherChannel launcher =
      new LauncherChannel(this::dispatchCommand, () -> Runtime.getRuntime().halt(1));
  private final Configuration conf = new YarnConfiguration();
  private final AMRMClient<ContainerRequest> scheduler = AMRMClient.createAMRMClient();
  private final Map<Priority, Deque<ContainerRequest>> requests = new HashMap<>();
  private final Map<String, Container> containers = new HashMap<>();
  private final Set<NodeId> decommissioningNodes = new HashSet<>();

  private final String driver;
  private final String nodeLabel;
  private StagingDirectory staging;
  private ContainerStarter starter;
  private long lastCommandNs;
  private int nodeCount;

  /** Set once the ResourceManager has rejected a heartbeat. No more are sent. */
  private boolean isRejected;

  private ApplicationMaster(String driver, String nodeLabel) {
    Configuration.addDefaultResource(Submission.SITE_FILE);
    this.driver = driver;
    this.nodeLabel = nodeLabel.isEmpty() ? null : nodeLabel;
  }

  /**
   * Arguments: the driver's address, the log service's address, the report's path, a node label
   * and, if the job has a record, the event log's path and the size that is already stored.
   */
  static void runProgram(String[] arguments) {
    ApplicationMaster master = new ApplicationMaster(arguments[0], arguments[3]);
    try {
      master.register(arguments[1], arguments[2]);
      if (arguments.length > 4) {
        master.recordWriter.complete(
            new RecordWriter(
                master.conf,
                master.launcher,
                new File(arguments[4]),
                Long.parseLong(arguments[5])));
      }
      master.runCommandLoop();
    } catch (IOException | YarnException | InterruptedException | RuntimeException | Error e) {
      e.printStackTrace();
    } finally {
      // Hadoop's threads would keep the JVM alive. The line "finished" signals success.
      Runtime.getRuntime().halt(0);
    }
  }

  /**
   * Registers with the ResourceManager. YARN stores one host and one port, but clients need two
   * ports, so the host field holds the log service's "host:port" and the port is the driver's.
   */
  private void register(String logServiceAddress, String report) throws IOException, YarnException {
    scheduler.init(conf);
    scheduler.start();
    int colon = driver.lastIndexOf(':');
    String owner = UserGroupInformation.isSecurityEnabled() ? System.getenv("USER") : null;
    String url = ReportServer.start(conf, driver.substring(0, colon), Paths.get(report), owner);
    scheduler
        .registerApplicationMaster(
            logServiceAddress, Integer.parseInt(driver.substring(colon + 1)), url)
        .getContainersFromPreviousAttempts()
        .forEach(this::onContainerInherited);
  }

  /** Runs on the channel's thread. */
  private void dispatchCommand(String command) {
    if (command.startsWith("store ")) {
      recordWriter.thenAccept(writer -> writer.write(command.substring("store ".length())));
    } else {
      commands.add(command);
    }
  }

  private void onContainerInherited(Container container) {
    if (containers.putIfAbsent(container.getId().toString(), container) == null) {
      launcher.sendLine(
          "inherited",
          container.getId(),
          container.getPriority().getPriority(),
          container.getNodeId());
    }
  }

  private void runCommandLoop() throws IOException, YarnException, InterruptedException {
    // Send the initial requests first, so that scheduling overlaps with the rest of the setup.
    while (!commands.isEmpty() && commands.peek().startsWith("request ")) {
      handleCommand(commands.poll());
    }
    sendHeartbeat();
    ContainerId containerId = ContainerId.fromString(System.getenv("CONTAINER_ID"));
    staging = new StagingDirectory(conf, containerId.getApplicationAttemptId().getApplicationId());
    starter = new ContainerStarter(conf, launcher, staging.listResources(), driver);

    while (true) {
      boolean isFast = System.nanoTime() - lastCommandNs < FAST_HEARTBEAT_DURATION_NS;
      String command =
          commands.poll(isFast ? FAST_HEARTBEAT_INTERVAL_MS : HEARTBEAT_INTERVAL_MS, MILLISECONDS);
      for (; command != null; command = commands.poll()) {
        if (command.startsWith("finish ")) {
          unregister(command.split(" ", 3));
          return;
        }
        handleCommand(command);
      }
      sendHeartbeat();
    }
  }

  private void handleCommand(String command) {
    lastCommandNs = System.nanoTime();
    String[] fields = command.split(" ");
    switch (fields[0]) {
      case "request":
        updateRequests(
            Priority.newInstance(Integer.parseInt(fields[1])), new ResourceRequest(fields[2]));
        break;
      case "start":
        starter.enqueueContainer(containers.get(fields[1]));
        break;
      case "blacklist":
        scheduler.updateBlacklist(getSchedulerNames(fields[1]), null);
        break;
      case "unblacklist":
        scheduler.updateBlacklist(null, getSchedulerNames(fields[1]));
        break;
      case "release":
        scheduler.releaseAssignedContainer(ContainerId.fromString(fields[1]));
        break;
      case "poll": // Only updates lastCommandNs, which shortens the heartbeat interval.
        break;
      default:
        throw new IllegalArgumentException("unknown command: " + command);
    }
  }

  /**
   * Returns the names that the scheduler may have for the node "HOST:PORT". Which one it uses
   * depends on yarn.scheduler.include-port-in-node-name.
   */
  private static List<String> getSchedulerNames(String node) {
    return Arrays.asList(node, NodeId.fromString(node).getHost());
  }

  private Deque<ContainerRequest> getPendingRequests(Priority role) {
    return requests.computeIfAbsent(role, key -> new ArrayDeque<>());
  }

  private void updateRequests(Priority role, ResourceRequest request) {
    Deque<ContainerRequest> pending = getPendingRequests(role);
    while (pending.size() > request.count) {
      scheduler.removeContainerRequest(pending.pop());
    }
    while (pending.size() < request.count) {
      pending.push(new ContainerRequest(request.toResource(), null, null, role, true, nodeLabel));
      scheduler.addContainerRequest(pending.peek());
    }
  }

  private void sendHeartbeat() throws IOException, YarnException {
    if (isRejected) {
      return;
    }
    try {
      AllocateResponse response = scheduler.allocate(0);
      if (response.getNumClusterNodes() != nodeCount) {
        nodeCount = response.getNumClusterNodes();
        launcher.sendLine("node-count", nodeCount);
      }
      response.getUpdatedNodes().forEach(this::onNodeUpdated);
      response.getContainersFromPreviousAttempts().forEach(this::onContainerInherited);
      response.getAllocatedContainers().forEach(this::onContainerAllocated);
      for (ContainerStatus status : response.getCompletedContainersStatuses()) {
        launcher.sendLine(
            "ended", status.getContainerId(), status.getExitStatus(), status.getDiagnostics());
      }
      if (response.getPreemptionMessage() != null) {
        onPreemptionWarning(response.getPreemptionMessage());
      }
    } catch (ApplicationAttemptNotFoundException e) {
      throw e; // YARN has ended this attempt; the job may continue in the next.
    } catch (YarnException e) {
      isRejected = true;
      launcher.sendLine("error", LauncherChannel.describeFailure(e));
    }
  }

  private void onNodeUpdated(NodeReport node) {
    if (node.getNodeState() != NodeState.DECOMMISSIONING) {
      decommissioningNodes.remove(node.getNodeId());
    } else if (decommissioningNodes.add(node.getNodeId())) {
      launcher.sendLine("decommissioning", node.getNodeId());
    }
  }

  /** A container may be reported twice, or be allocated after its request was removed. */
  private void onContainerAllocated(Container container) {
    if (containers.putIfAbsent(container.getId().toString(), container) != null) {
      return;
    }
    ContainerRequest satisfied = getPendingRequests(container.getPriority()).poll();
    if (satisfied != null) {
      scheduler.removeContainerRequest(satisfied);
    }
    if (decommissioningNodes.contains(container.getNodeId())) {
      scheduler.releaseAssignedContainer(container.getId());
      if (satisfied != null) {
        getPendingRequests(container.getPriority()).push(satisfied);
        scheduler.addContainerRequest(satisfied);
      }
      return;
    }
    launcher.sendLine(
        "granted", container.getId(), container.getPriority().getPriority(), container.getNodeId());
  }

  private void onPreemptionWarning(PreemptionMessage message) {
    Set<PreemptionContainer> preempted = new HashSet<>();
    if (message.getStrictContract() != null) {
      preempted.addAll(message.getStrictContract().getContainers());
    }
    if (message.getContract() != null) {
      preempted.addAll(message.getContract().getContainers());
    }
    preempted.forEach(container -> launcher.sendLine("preempting", container.getId()));
  }

  /** Unregisters before deleting the staged files, which another attempt would need until then. */
  private void unregister(String... fields) throws IOException, YarnException {
    scheduler.unregisterApplicationMaster(
        FinalApplicationStatus.valueOf(fields[1]), fields[2], null);
    recordWriter.thenAccept(RecordWriter::close);
    staging.delete(launcher);
    launcher.sendLine("finished");
  }
}
