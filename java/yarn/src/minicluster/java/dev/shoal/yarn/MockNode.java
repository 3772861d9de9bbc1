package dev.shoal.yarn;

import static java.util.concurrent.TimeUnit.MILLISECONDS;

import java.io.IOException;
import java.util.List;
import java.util.concurrent.Executors;
import java.util.concurrent.ScheduledExecutorService;
import org.apache.hadoop.yarn.api.records.NodeId;
import org.apache.hadoop.yarn.api.records.Resource;
import org.apache.hadoop.yarn.exceptions.YarnException;
import org.apache.hadoop.yarn.server.api.protocolrecords.RegisterNodeManagerRequest;
import org.apache.hadoop.yarn.server.api.protocolrecords.UnRegisterNodeManagerRequest;
import org.apache.hadoop.yarn.server.resourcemanager.ResourceManager;
import org.apache.hadoop.yarn.server.resourcemanager.rmnode.RMNode;
import org.apache.hadoop.yarn.server.resourcemanager.scheduler.event.NodeUpdateSchedulerEvent;
import org.apache.hadoop.yarn.util.YarnVersionInfo;

/** A node that the scheduler considers healthy, but whose NodeManager port belongs to a test. */
final class MockNode {
  private static final int GPU_COUNT = 12;
  private static final int MEMORY_MIB = 32768;
  private static final int CPU_COUNT = 64;
  private static final long HEARTBEAT_INTERVAL_MS = 100;

  private final ScheduledExecutorService timer = Executors.newSingleThreadScheduledExecutor();
  private final ResourceManager manager;
  private final NodeId id;

  /** Registers the node localhost:{@code port}. */
  MockNode(ResourceManager manager, int port) throws IOException, YarnException {
    this.manager = manager;
    id = NodeId.newInstance("localhost", port);
    Resource capacity = Resource.newInstance(MEMORY_MIB, CPU_COUNT);
    capacity.setResourceValue(ResourceRequest.GPU_RESOURCE, GPU_COUNT);
    manager
        .getResourceTrackerService()
        .registerNodeManager(
            RegisterNodeManagerRequest.newInstance(
                id, port, capacity, YarnVersionInfo.getVersion(), List.of(), List.of()));
    RMNode node = manager.getRMContext().getRMNodes().get(id);
    var handler = manager.getRMContext().getDispatcher().getEventHandler();
    timer.scheduleWithFixedDelay(
        () -> handler.handle(new NodeUpdateSchedulerEvent(node)),
        HEARTBEAT_INTERVAL_MS,
        HEARTBEAT_INTERVAL_MS,
        MILLISECONDS);
  }

  void unregister() throws IOException, YarnException {
    timer.close();
    manager
        .getResourceTrackerService()
        .unRegisterNodeManager(UnRegisterNodeManagerRequest.newInstance(id));
  }
}
