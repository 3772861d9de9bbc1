package dev.shoal.proto;

import static java.util.Objects.requireNonNull;

import java.util.ArrayList;
import java.util.List;

/** The jobs of a cluster. */
public final class ClusterDef extends Message {
  /** Builds a {@link ClusterDef}. */
  public static final class Builder {
    private final List<JobDef> jobs = new ArrayList<>();

    private Builder() {}

    public Builder addJob(JobDef job) {
      jobs.add(requireNonNull(job, "job"));
      return this;
    }

    public Builder addJob(JobDef.Builder job) {
      return addJob(job.build());
    }

    public Builder addAllJob(Iterable<JobDef> newJobs) {
      newJobs.forEach(this::addJob);
      return this;
    }

    public ClusterDef build() {
      return new ClusterDef(this);
    }
  }

  private final List<JobDef> jobs;

  private ClusterDef(Builder builder) {
    jobs = List.copyOf(builder.jobs);
  }

  public static Builder newBuilder() {
    return new Builder();
  }

  public Builder toBuilder() {
    return newBuilder().addAllJob(jobs);
  }

  public List<JobDef> getJobList() {
    return jobs;
  }

  @Override
  public byte[] toByteArray() {
    Encoder encoder = new Encoder();
    jobs.forEach(job -> encoder.put(1, job.toByteArray()));
    return encoder.toByteArray();
  }

  @Override
  public String toString() {
    return jobs.toString();
  }
}
