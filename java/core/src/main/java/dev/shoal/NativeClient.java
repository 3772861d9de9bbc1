package dev.shoal;

import static dev.shoal.NativeLibrary.allocateString;
import static dev.shoal.NativeLibrary.allocateStrings;
import static dev.shoal.NativeLibrary.invoke;
import static dev.shoal.NativeLibrary.invokeChecked;
import static dev.shoal.NativeLibrary.link;
import static dev.shoal.NativeLibrary.linkFallible;
import static dev.shoal.Structs.offsetOf;
import static java.lang.foreign.ValueLayout.ADDRESS;
import static java.lang.foreign.ValueLayout.JAVA_BOOLEAN;
import static java.lang.foreign.ValueLayout.JAVA_DOUBLE;
import static java.lang.foreign.ValueLayout.JAVA_INT;
import static java.lang.foreign.ValueLayout.JAVA_LONG;

import dev.shoal.Handle.Lease;
import java.lang.foreign.Arena;
import java.lang.foreign.MemorySegment;
import java.lang.invoke.MethodHandle;
import java.util.List;

/**
 * Binds include/shoal/client.h. See {@link NativeLibrary}. Operations on a variable take a lease on
 * its client, which owns the variable.
 */
final class NativeClient {
  private static final MethodHandle SHOAL_CLIENT_OPEN =
      linkFallible("shoal_client_open", ADDRESS, ADDRESS, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_CLIENT_OPEN_CLUSTER =
      linkFallible("shoal_client_open_cluster", ADDRESS, JAVA_LONG, ADDRESS, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_CLIENT_SHARD_COUNT =
      link("shoal_client_shard_count", JAVA_INT, ADDRESS);
  private static final MethodHandle SHOAL_CLIENT_SAVE =
      linkFallible("shoal_client_save", ADDRESS, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_CLIENT_RESTORE =
      linkFallible("shoal_client_restore", ADDRESS, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_CLIENT_FLUSH =
      linkFallible("shoal_client_flush", ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_CLIENT_RESET =
      linkFallible("shoal_client_reset", ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_CLIENT_CLOSE =
      linkFallible("shoal_client_close", ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_CLIENT_FIND_OR_CREATE_VARIABLE =
      linkFallible(
          "shoal_client_find_or_create_variable",
          ADDRESS,
          ADDRESS,
          ADDRESS,
          ADDRESS,
          ADDRESS,
          ADDRESS);
  private static final MethodHandle SHOAL_CLIENT_READ_INTO =
      linkFallible("shoal_client_read_into", ADDRESS, ADDRESS, JAVA_LONG, ADDRESS);
  private static final MethodHandle SHOAL_CLIENT_GATHER_INTO =
      linkFallible(
          "shoal_client_gather_into", ADDRESS, ADDRESS, JAVA_LONG, ADDRESS, JAVA_LONG, ADDRESS);
  private static final MethodHandle SHOAL_CLIENT_ASSIGN =
      linkFallible("shoal_client_assign", ADDRESS, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_CLIENT_ADD =
      linkFallible("shoal_client_add", ADDRESS, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_CLIENT_SCATTER_ADD =
      linkFallible("shoal_client_scatter_add", ADDRESS, ADDRESS, JAVA_LONG, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_CLIENT_STEP =
      linkFallible("shoal_client_step", ADDRESS, ADDRESS, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_CLIENT_STEP_ROWS =
      linkFallible(
          "shoal_client_step_rows", ADDRESS, ADDRESS, ADDRESS, JAVA_LONG, ADDRESS, ADDRESS);

  private static final long ARRAY_DTYPE = offsetOf(Structs.ARRAY, "dtype");
  private static final long ARRAY_RANK = offsetOf(Structs.ARRAY, "rank");
  private static final long ARRAY_DIMS = offsetOf(Structs.ARRAY, "dims");
  private static final long ARRAY_DATA = offsetOf(Structs.ARRAY, "data");
  private static final long ARRAY_SIZE_BYTES = offsetOf(Structs.ARRAY, "size_bytes");

  private static final long OPTIMIZER_KIND = offsetOf(Structs.OPTIMIZER, "kind");
  private static final long OPTIMIZER_LEARNING_RATE = offsetOf(Structs.OPTIMIZER, "learning_rate");
  private static final long OPTIMIZER_EPSILON = offsetOf(Structs.OPTIMIZER, "epsilon");
  private static final long OPTIMIZER_INITIAL_ACCUMULATOR =
      offsetOf(Structs.OPTIMIZER, "initial_accumulator");
  private static final long OPTIMIZER_BETA1 = offsetOf(Structs.OPTIMIZER, "beta1");
  private static final long OPTIMIZER_BETA2 = offsetOf(Structs.OPTIMIZER, "beta2");

  /** A variable or a table, and whether the call that returned it has created it. */
  record Found(MemorySegment pointer, boolean created) {}

  private NativeClient() {}

  /** Connects to {@code target} with a {@code shoal_client_options}, and returns the client. */
  static MemorySegment open(Arena arena, String target, MemorySegment options) {
    MemorySegment address = allocateString(arena, target);
    MemorySegment out = arena.allocate(ADDRESS);
    invokeChecked(error -> (int) SHOAL_CLIENT_OPEN.invokeExact(address, options, out, error));
    return out.get(ADDRESS, 0);
  }

  static MemorySegment openCluster(Arena arena, List<String> targets, MemorySegment options) {
    MemorySegment addresses = allocateStrings(arena, targets);
    long count = targets.size();
    MemorySegment out = arena.allocate(ADDRESS);
    invokeChecked(error ->
        (int) SHOAL_CLIENT_OPEN_CLUSTER.invokeExact(addresses, count, options, out, error));
    return out.get(ADDRESS, 0);
  }

  static int getShardCount(Lease client) {
    return invoke(() -> (int) SHOAL_CLIENT_SHARD_COUNT.invokeExact(client.pointer()));
  }

  static void save(Lease client, String directory) {
    useCheckpoint(SHOAL_CLIENT_SAVE, client, directory);
  }

  static void restore(Lease client, String directory) {
    useCheckpoint(SHOAL_CLIENT_RESTORE, client, directory);
  }

  private static void useCheckpoint(MethodHandle function, Lease client, String directory) {
    try (Arena arena = Arena.ofConfined()) {
      MemorySegment path = allocateString(arena, directory);
      invokeChecked(error -> (int) function.invokeExact(client.pointer(), path, error));
    }
  }

  static void flush(Lease client) {
    invokeChecked(
        client.arena().error(),
        error -> (int) SHOAL_CLIENT_FLUSH.invokeExact(client.pointer(), error));
  }

  static void reset(Lease client) {
    invokeChecked(
        client.arena().error(),
        error -> (int) SHOAL_CLIENT_RESET.invokeExact(client.pointer(), error));
  }

  static void close(MemorySegment client) {
    invokeChecked(error -> (int) SHOAL_CLIENT_CLOSE.invokeExact(client, error));
  }

  /** Finds or creates a variable and returns it. A null {@code initial} means zeros. */
  static Found getOrCreateVariable(
      Lease client, String name, DataType type, long[] shape, Elements initial) {
    // An initial value is often far larger than any update, so the client's arena is not used.
    try (Arena strings = Arena.ofConfined();
        ArgumentArena arena = new ArgumentArena()) {
      MemorySegment nameString = allocateString(strings, name);
      MemorySegment array =
          createArray(arena, type, shape.length, arena.prepareInput(shape), initial);
      MemorySegment out = arena.allocateStruct(ADDRESS);
      MemorySegment created = strings.allocate(JAVA_BOOLEAN);
      invokeChecked(
          arena.error(),
          error ->
              (int)
                  SHOAL_CLIENT_FIND_OR_CREATE_VARIABLE.invokeExact(
                      client.pointer(), nameString, array, out, created, error));
      return new Found(out.get(ADDRESS, 0), created.get(JAVA_BOOLEAN, 0));
    }
  }

  static void read(Lease client, MemorySegment variable, Elements out) {
    MemorySegment buffer = client.arena().prepareOutput(out);
    invokeChecked(
        client.arena().error(),
        error -> (int) SHOAL_CLIENT_READ_INTO.invokeExact(variable, buffer, out.sizeBytes, error));
    out.copyFromNative(buffer, out.sizeBytes);
  }

  static void gather(Lease client, MemorySegment variable, Elements ids, Elements out) {
    MemorySegment buffer = client.arena().prepareOutput(out);
    MemorySegment idArray = client.arena().prepareInput(ids);
    invokeChecked(
        client.arena().error(),
        error ->
            (int)
                SHOAL_CLIENT_GATHER_INTO.invokeExact(
                    variable, idArray, ids.count(), buffer, out.sizeBytes, error));
    out.copyFromNative(buffer, out.sizeBytes);
  }

  static void assign(Lease client, MemorySegment variable, Elements value) {
    MemorySegment array = createVector(client.arena(), value);
    invokeChecked(
        client.arena().error(),
        error -> (int) SHOAL_CLIENT_ASSIGN.invokeExact(variable, array, error));
  }

  static void add(Lease client, MemorySegment variable, Elements delta) {
    MemorySegment array = createVector(client.arena(), delta);
    invokeChecked(
        client.arena().error(),
        error -> (int) SHOAL_CLIENT_ADD.invokeExact(variable, array, error));
  }

  static void scatterAdd(Lease client, MemorySegment variable, Elements ids, Elements rows) {
    MemorySegment array = createVector(client.arena(), rows);
    MemorySegment idArray = client.arena().prepareInput(ids);
    invokeChecked(
        client.arena().error(),
        error ->
            (int)
                SHOAL_CLIENT_SCATTER_ADD.invokeExact(variable, idArray, ids.count(), array, error));
  }

  static void step(Lease client, MemorySegment variable, Optimizer optimizer, Elements gradient) {
    MemorySegment settings = createOptimizer(client.arena(), optimizer);
    MemorySegment array = createVector(client.arena(), gradient);
    invokeChecked(
        client.arena().error(),
        error -> (int) SHOAL_CLIENT_STEP.invokeExact(variable, settings, array, error));
  }

  static void stepRows(
      Lease client, MemorySegment variable, Optimizer optimizer, Elements ids, Elements gradient) {
    MemorySegment settings = createOptimizer(client.arena(), optimizer);
    MemorySegment array = createVector(client.arena(), gradient);
    MemorySegment idArray = client.arena().prepareInput(ids);
    invokeChecked(
        client.arena().error(),
        error ->
            (int)
                SHOAL_CLIENT_STEP_ROWS.invokeExact(
                    variable, settings, idArray, ids.count(), array, error));
  }

  /** Returns a one-dimensional {@code shoal_array} of {@code data}. */
  static MemorySegment createVector(ArgumentArena arena, Elements data) {
    MemorySegment dims = arena.allocateStruct(JAVA_LONG);
    dims.set(JAVA_LONG, 0, data.count());
    return createArray(arena, data.type, 1, dims, data);
  }

  /** Returns a {@code shoal_array}. Its data pointer is NULL if {@code data} is null. */
  private static MemorySegment createArray(
      ArgumentArena arena, DataType type, int rank, MemorySegment dims, Elements data) {
    MemorySegment array = arena.allocateStruct(Structs.ARRAY);
    array.set(JAVA_INT, ARRAY_DTYPE, type.nativeValue);
    array.set(JAVA_INT, ARRAY_RANK, rank);
    array.set(ADDRESS, ARRAY_DIMS, dims);
    if (data != null) {
      array.set(ADDRESS, ARRAY_DATA, arena.prepareInput(data));
      array.set(JAVA_LONG, ARRAY_SIZE_BYTES, data.sizeBytes);
    }
    return array;
  }

  static MemorySegment createOptimizer(ArgumentArena arena, Optimizer optimizer) {
    MemorySegment struct = arena.allocateStruct(Structs.OPTIMIZER);
    struct.set(JAVA_INT, OPTIMIZER_KIND, optimizer.kind.ordinal());
    struct.set(JAVA_DOUBLE, OPTIMIZER_LEARNING_RATE, optimizer.learningRate);
    struct.set(JAVA_DOUBLE, OPTIMIZER_EPSILON, optimizer.epsilon);
    struct.set(JAVA_DOUBLE, OPTIMIZER_INITIAL_ACCUMULATOR, optimizer.initialAccumulator);
    struct.set(JAVA_DOUBLE, OPTIMIZER_BETA1, optimizer.beta1);
    struct.set(JAVA_DOUBLE, OPTIMIZER_BETA2, optimizer.beta2);
    return struct;
  }
}
