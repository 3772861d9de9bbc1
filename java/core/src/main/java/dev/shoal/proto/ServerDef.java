package dev.shoal.proto;

import static java.util.Objects.requireNonNull;

/** A cluster, and the job name and task index of one server in it. */
public final class ServerDef extends Message {
  /** Builds a {@link ServerDef}. */
  public static final class Builder {
    private ClusterDef cluster = ClusterDef.newBuilder().build();
    private String jobName = "";
    private int taskIndex;
    private String protocol = "";
    private int port;

    private Builder() {}

    public Builder setCluster(ClusterDef cluster) {
      this.cluster = requireNonNull(cluster, "cluster");
      return this;
    }

    public Builder setCluster(ClusterDef.Builder cluster) {
      return setCluster(cluster.build());
    }

    public Builder setJobName(String jobName) {
      this.jobName = requireNonNull(jobName, "jobName");
      return this;
    }

    public Builder setTaskIndex(int taskIndex) {
      this.taskIndex = taskIndex;
      return this;
    }

    /** Sets the protocol. Only "grpc" is supported. */
    public Builder setProtocol(String protocol) {
      this.protocol = requireNonNull(protocol, "protocol");
      return this;
    }

    /** Sets the port to listen on, if it differs from the port in the task's address. */
    public Builder setPort(int port) {
      this.port = port;
      return this;
    }

    public ServerDef build() {
      return new ServerDef(this);
    }
  }

  private final ClusterDef cluster;
  private final String jobName;
  private final int taskIndex;
  private final String protocol;
  private final int port;

  private ServerDef(Builder builder) {
    cluster = builder.cluster;
    jobName = builder.jobName;
    taskIndex = builder.taskIndex;
    protocol = builder.protocol;
    port = builder.port;
  }

  public static Builder newBuilder() {
    return new Builder();
  }

  public Builder toBuilder() {
    return newBuilder()
        .setCluster(cluster)
        .setJobName(jobName)
        .setTaskIndex(taskIndex)
        .setProtocol(protocol)
        .setPort(port);
  }

  public ClusterDef getCluster() {
    return cluster;
  }

  public String getJobName() {
    return jobName;
  }

  public int getTaskIndex() {
    return taskIndex;
  }

  public String getProtocol() {
    return protocol;
  }

  public int getPort() {
    return port;
  }

  @Override
  public byte[] toByteArray() {
    return new Encoder()
        .put(1, cluster.toByteArray())
        .putUnlessDefault(2, jobName)
        .putUnlessDefault(3, taskIndex)
        .putUnlessDefault(5, protocol)
        .putUnlessDefault(6, port)
        .toByteArray();
  }

  @Override
  public String toString() {
    return "/job:" + jobName + "/task:" + taskIndex + " of " + cluster;
  }
}
