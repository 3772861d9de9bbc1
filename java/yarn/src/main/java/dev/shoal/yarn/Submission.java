package dev.shoal.yarn;

import java.io.File;
import java.io.IOException;
import java.io.OutputStream;
import java.nio.file.Files;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.HashMap;
import java.util.HashSet;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.security.Credentials;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.yarn.api.records.ApplicationSubmissionContext;
import org.apache.hadoop.yarn.api.records.NodeLabel;
import org.apache.hadoop.yarn.api.records.NodeReport;
import org.apache.hadoop.yarn.api.records.NodeState;
import org.apache.hadoop.yarn.api.records.Priority;
import org.apache.hadoop.yarn.api.records.QueueInfo;
import org.apache.hadoop.yarn.api.records.Resource;
import org.apache.hadoop.yarn.client.api.YarnClient;
import org.apache.hadoop.yarn.client.util.YarnClientUtils;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.exceptions.YarnException;

/** A job's YARN settings, which the shoal command passes as KEY=VALUE arguments. */
final class Submission {
  /** The client's Hadoop settings, which override the node's in the ApplicationMaster. */
  static final String SITE_FILE = "shoal-site.xml";

  private static final long MASTER_MEMORY_MIB = 1024;

  private final Map<String, String> settings = new HashMap<>();
  private final List<ResourceRequest> requests = new ArrayList<>();

  Submission(List<String> arguments) {
    for (String argument : arguments) {
      String[] pair = argument.split("=", 2);
      if ("request".equals(pair[0])) {
        requests.add(new ResourceRequest(pair[1]));
      } else {
        settings.put(pair[0], pair[1]);
      }
    }
  }

  boolean needsGpus() {
    return requests.stream().anyMatch(request -> request.gpus > 0);
  }

  long getStartTimeoutMs() {
    return Long.parseLong(settings.get("start-timeout-ms"));
  }

  private String[] getListSetting(String key) {
    return settings.containsKey(key) ? settings.get(key).trim().split("\\s*,\\s*") : new String[0];
  }

  /** Throws if the job would not fit even if the cluster were idle. */
  void checkClusterCapacity(YarnClient yarn, Resource maximum) throws IOException, YarnException {
    for (ResourceRequest request : requests) {
      request.checkSize(maximum);
    }
    if (settings.containsKey("cluster-grows")) {
      return;
    }

    List<NodeReport> nodes = yarn.getNodeReports(NodeState.RUNNING, NodeState.UNHEALTHY);
    long totalMib = nodes.stream().mapToLong(node -> node.getCapability().getMemorySize()).sum();
    String label = settings.get("node-label");
    if (label != null) {
      nodes.removeIf(node -> !node.getNodeLabels().contains(label));
      if (nodes.isEmpty()) {
        throw new IOException("no node has the label " + label);
      }
    }
    long requiredMib = MASTER_MEMORY_MIB;
    for (ResourceRequest request : requests) {
      request.checkCount(nodes);
      requiredMib += request.count * request.memoryMib;
    }
    if (requiredMib > totalMib) {
      throw new IOException(
          String.format(
              "the job and its ApplicationMaster need %d MiB of memory, but the cluster has %d",
              requiredMib, totalMib));
    }
  }

  /** Uploads the job's files, and fills in {@code context}. */
  void prepare(
      ApplicationSubmissionContext context,
      Configuration conf,
      StagingDirectory staging,
      StagingDirectory.CancellationCheck cancellation)
      throws IOException, InterruptedException {
    File uploadDirectory = new File(settings.get("upload-directory"));
    writeSiteFile(conf, new File(uploadDirectory, StagingDirectory.RUNTIME + "/conf/" + SITE_FILE));
    staging.upload(uploadDirectory, cancellation);
    context.setAMContainerSpec(
        ContainerLaunch.createContext(
            "yarn-master",
            Collections.singletonMap(
                StagingDirectory.RUNTIME, staging.listResources().get(StagingDirectory.RUNTIME)),
            Collections.singletonMap("CLASSPATH", buildHadoopClassPath(conf)),
            obtainCredentials(conf, staging)));
    context.setApplicationName(settings.get("name"));
    context.setApplicationType("Shoal");
    context.setApplicationTags(new HashSet<>(Arrays.asList(getListSetting("tags"))));
    context.setQueue(settings.getOrDefault("queue", YarnConfiguration.DEFAULT_QUEUE_NAME));
    context.setResource(Resource.newInstance(MASTER_MEMORY_MIB, 1));
    context.setAttemptFailuresValidityInterval(Long.parseLong(settings.get("failure-reset-ms")));
    context.setKeepContainersAcrossApplicationAttempts(settings.containsKey("keep-containers"));
    if (settings.containsKey("priority")) {
      context.setPriority(Priority.newInstance(Integer.parseInt(settings.get("priority"))));
    }
  }

  /**
   * Gives the ApplicationMaster the tasks' node label if it has no capacity elsewhere. Otherwise it
   * stays off the labelled nodes, which are often scarce or short-lived.
   */
  void applyMasterLabel(YarnClient yarn, ApplicationSubmissionContext context)
      throws YarnException {
    String label = settings.get("node-label");
    try {
      if (label != null && !hasCapacityWithoutLabel(yarn, context.getQueue())) {
        context.setNodeLabelExpression(label);
      }
    } catch (IOException e) {
      // A placement rule may choose the queue. If none does, the submission reports the error.
      context.setNodeLabelExpression(label);
    }
  }

  private static boolean hasCapacityWithoutLabel(YarnClient yarn, String queueName)
      throws IOException, YarnException {
    QueueInfo queue = yarn.getQueueInfo(queueName);
    if (queue == null) {
      return false;
    }
    String defaultLabel = queue.getDefaultNodeLabelExpression();
    boolean hasDefaultLabel =
        defaultLabel != null
            && !defaultLabel.isEmpty()
            && !NodeLabel.DEFAULT_NODE_LABEL_PARTITION.equals(defaultLabel);
    return hasDefaultLabel
        || (queue.getCapacity() > 0
            && yarn.getNodeReports(NodeState.RUNNING).stream()
                .anyMatch(node -> node.getNodeLabels().isEmpty()));
  }

  private void writeSiteFile(Configuration conf, File file) throws IOException {
    Configuration site = new Configuration(false);
    for (Map.Entry<String, String> entry : conf) {
      if (!Settings.isDefault(conf, entry.getKey())) {
        site.set(entry.getKey(), entry.getValue());
      }
    }
    if (needsGpus()) {
      site.set(YarnConfiguration.RESOURCE_TYPES, ResourceRequest.GPU_RESOURCE);
    }
    Files.createDirectories(file.toPath().getParent());
    try (OutputStream out = Files.newOutputStream(file.toPath())) {
      site.writeXml(out);
    }
  }

  /** Returns the cluster's configured class path, followed by the client's Hadoop class path. */
  private String buildHadoopClassPath(Configuration conf) {
    Set<String> entries =
        new LinkedHashSet<>(
            conf.getTrimmedStringCollection(YarnConfiguration.YARN_APPLICATION_CLASSPATH));
    if (entries.isEmpty()) {
      Collections.addAll(entries, YarnConfiguration.DEFAULT_YARN_APPLICATION_CLASSPATH);
    }
    for (String entry : settings.get("hadoop-class-path").split(":")) {
      if (entry.matches("/[\\w/.*+@ -]*")) {
        entries.add(entry);
      }
    }
    return String.join(":", entries);
  }

  private Credentials obtainCredentials(Configuration conf, StagingDirectory staging)
      throws IOException {
    Credentials credentials = UserGroupInformation.getCurrentUser().getCredentials();
    if (UserGroupInformation.isSecurityEnabled()) {
      String renewer = YarnClientUtils.getRmPrincipal(conf);
      staging.getPath().getFileSystem(conf).addDelegationTokens(renewer, credentials);
      for (String uri : getListSetting("file-systems")) {
        new Path(uri).getFileSystem(conf).addDelegationTokens(renewer, credentials);
      }
    }
    return credentials;
  }
}
