package dev.shoal.yarn;

import java.io.IOException;
import java.util.List;
import org.apache.hadoop.yarn.api.records.NodeReport;
import org.apache.hadoop.yarn.api.records.Resource;
import org.apache.hadoop.yarn.api.records.ResourceInformation;

/** A request for {@code count} containers of one size, for a role. */
final class ResourceRequest {
  static final String GPU_RESOURCE = ResourceInformation.GPU_URI;

  final String role;
  final int count;
  final long memoryMib;
  final long cpus;
  final long gpus;

  /** Parses "ROLE,COUNT,MIB,CPUS,GPUS". */
  ResourceRequest(String text) {
    String[] fields = text.split(",");
    role = fields[0];
    count = Integer.parseInt(fields[1]);
    memoryMib = Long.parseLong(fields[2]);
    cpus = Long.parseLong(fields[3]);
    gpus = Long.parseLong(fields[4]);
  }

  Resource toResource() {
    Resource size = Resource.newInstance(memoryMib, (int) cpus);
    if (gpus > 0) {
      size.setResourceValue(GPU_RESOURCE, gpus);
    }
    return size;
  }

  /** Throws if a container would exceed {@code maximum}, YARN's maximum allocation. */
  void checkSize(Resource maximum) throws IOException {
    checkAmount(memoryMib, maximum.getMemorySize(), "MiB of memory (--memory)");
    checkAmount(cpus, maximum.getVirtualCores(), "CPUs (--cpus)");
    checkAmount(gpus, getGpuCount(maximum), "GPUs (--gpus)");
  }

  private void checkAmount(long requested, long limit, String unit) throws IOException {
    if (requested > limit) {
      throw new IOException(
          String.format(
              "each %s requests %d %s, but the cluster's maximum per container is %d",
              role, requested, unit, limit));
    }
  }

  /**
   * Throws if {@code nodes} could not hold {@code count} containers even when idle. CPUs are not
   * counted, because most schedulers are configured to ignore them.
   */
  void checkCount(List<NodeReport> nodes) throws IOException {
    long capacityCount = 0;
    for (NodeReport node : nodes) {
      long countByMemory = node.getCapability().getMemorySize() / memoryMib;
      capacityCount +=
          gpus > 0
              ? Math.min(countByMemory, getGpuCount(node.getCapability()) / gpus)
              : countByMemory;
    }
    if (count > capacityCount) {
      throw new IOException(
          String.format(
              "%s needs %d containers of %d MiB%s, but the cluster's %d nodes can hold %d",
              role,
              count,
              memoryMib,
              gpus > 0 ? " and " + gpus + " GPUs" : "",
              nodes.size(),
              capacityCount));
    }
  }

  private static long getGpuCount(Resource resource) {
    for (ResourceInformation information : resource.getResources()) {
      if (GPU_RESOURCE.equals(information.getName())) {
        return information.getValue();
      }
    }
    return 0;
  }
}
