package dev.shoal.proto;

import static java.util.Objects.requireNonNull;

import java.util.Collections;
import java.util.Map;
import java.util.TreeMap;

/** A role, which TensorFlow calls a job, and the address of each of its tasks. */
public final class JobDef extends Message {
  /** Builds a {@link JobDef}. */
  public static final class Builder {
    private String name = "";
    private final Map<Integer, String> tasks = new TreeMap<>();

    private Builder() {}

    public Builder setName(String name) {
      this.name = requireNonNull(name, "name");
      return this;
    }

    /** Sets the "host:port" of a task. */
    public Builder putTasks(int index, String address) {
      tasks.put(index, requireNonNull(address, "address"));
      return this;
    }

    public Builder putAllTasks(Map<Integer, String> addresses) {
      addresses.forEach(this::putTasks);
      return this;
    }

    public JobDef build() {
      return new JobDef(this);
    }
  }

  private final String name;
  private final Map<Integer, String> tasks;

  private JobDef(Builder builder) {
    name = builder.name;
    tasks = Collections.unmodifiableMap(new TreeMap<>(builder.tasks));
  }

  public static Builder newBuilder() {
    return new Builder();
  }

  public Builder toBuilder() {
    return newBuilder().setName(name).putAllTasks(tasks);
  }

  public String getName() {
    return name;
  }

  public Map<Integer, String> getTasksMap() {
    return tasks;
  }

  @Override
  public byte[] toByteArray() {
    Encoder encoder = new Encoder().putUnlessDefault(1, name);
    tasks.forEach((index, address) ->
        encoder.put(2, new Encoder().put(1, index).put(2, address).toByteArray()));
    return encoder.toByteArray();
  }

  @Override
  public String toString() {
    return name + tasks;
  }
}
