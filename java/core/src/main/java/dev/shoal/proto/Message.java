package dev.shoal.proto;

import java.util.Arrays;

/** An immutable message. Two are equal if their types and bytes are. */
public abstract sealed class Message permits ClusterDef, JobDef, ServerDef {
  Message() {}

  /** Returns the message in protobuf's wire format. */
  public abstract byte[] toByteArray();

  @Override
  public final boolean equals(Object other) {
    return getClass().isInstance(other)
        && Arrays.equals(toByteArray(), ((Message) other).toByteArray());
  }

  @Override
  public final int hashCode() {
    return Arrays.hashCode(toByteArray());
  }
}
