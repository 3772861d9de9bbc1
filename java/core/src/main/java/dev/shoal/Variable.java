package dev.shoal;

import static dev.shoal.ShoalException.invalidArgument;

import dev.shoal.Handle.Lease;
import java.lang.foreign.MemorySegment;
import java.util.Arrays;

/**
 * A variable on a server, usable until its {@link Client} is closed.
 *
 * <p>Data has the variable's type and is flat, in row-major order. {@code ids}, an int[], a long[]
 * or a LongBuffer, select rows along the first dimension. Updates are queued.
 */
public final class Variable {

  private final Handle client;
  private final MemorySegment variable;
  private final boolean created;
  private final String name;
  private final DataType type;
  private final long[] shape;

  Variable(Handle client, NativeClient.Found found, String name, DataType type, long[] shape) {
    this.client = client;
    this.variable = found.pointer();
    this.created = found.created();
    this.name = name;
    this.type = type;
    this.shape = shape;
  }

  public String name() {
    return name;
  }

  /** Returns whether the call that returned this object created the variable, or found it. */
  public boolean created() {
    return created;
  }

  public DataType type() {
    return type;
  }

  public long[] shape() {
    return shape.clone();
  }

  /** Fills {@code out} with a snapshot, and returns it. */
  public <T> T read(T out) {
    Elements destination = checkType(Elements.writable(out, "out"));
    try (Lease lease = client.acquire()) {
      NativeClient.read(lease, variable, destination);
    }
    return out;
  }

  /** Fills {@code out} with a snapshot of the rows at {@code ids}, and returns it. */
  public <T> T gather(Object ids, T out) {
    Elements rowIds = toRowIds(ids);
    Elements destination = checkType(Elements.writable(out, "out"));
    try (Lease lease = client.acquire()) {
      NativeClient.gather(lease, variable, rowIds, destination);
    }
    return out;
  }

  public void assign(Object value) {
    Elements data = checkType(Elements.readable(value, "value"));
    try (Lease lease = client.acquire()) {
      NativeClient.assign(lease, variable, data);
    }
  }

  public void add(Object delta) {
    Elements data = checkType(Elements.readable(delta, "delta"));
    try (Lease lease = client.acquire()) {
      NativeClient.add(lease, variable, data);
    }
  }

  /** Adds {@code rows} to the rows at {@code ids}. The rows of a repeated id accumulate. */
  public void scatterAdd(Object ids, Object rows) {
    Elements rowIds = toRowIds(ids);
    Elements data = checkType(Elements.readable(rows, "rows"));
    try (Lease lease = client.acquire()) {
      NativeClient.scatterAdd(lease, variable, rowIds, data);
    }
  }

  /** Applies an optimizer step to the whole variable, on the server. */
  public void step(Optimizer optimizer, Object gradient) {
    Elements data = checkType(Elements.readable(gradient, "gradient"));
    try (Lease lease = client.acquire()) {
      NativeClient.step(lease, variable, optimizer, data);
    }
  }

  /** Applies an optimizer step to only the rows at {@code ids}, on the server. */
  public void step(Optimizer optimizer, Object ids, Object gradient) {
    Elements rowIds = toRowIds(ids);
    Elements data = checkType(Elements.readable(gradient, "gradient"));
    try (Lease lease = client.acquire()) {
      NativeClient.stepRows(lease, variable, optimizer, rowIds, data);
    }
  }

  private Elements checkType(Elements data) {
    if (data.requireTyped().type != type) {
      throw invalidArgument("variable %s has type %s, not %s", name, type, data.type);
    }
    return data;
  }

  /** Returns {@code ids} as int64 elements. An int[] is widened. */
  static Elements toRowIds(Object ids) {
    Object widened = ids instanceof int[] ints ? Arrays.stream(ints).asLongStream().toArray() : ids;
    Elements rowIds = Elements.readable(widened, "ids");
    if (rowIds.type != DataType.INT64) {
      throw invalidArgument("ids has %s, expected an int[], a long[] or a LongBuffer", rowIds);
    }
    return rowIds;
  }

  @Override
  public String toString() {
    return name + ": " + type + Arrays.toString(shape);
  }
}
