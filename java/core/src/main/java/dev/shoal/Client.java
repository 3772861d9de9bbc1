package dev.shoal;

import static java.util.Objects.requireNonNull;

import dev.shoal.Handle.Lease;
import java.lang.foreign.Arena;
import java.lang.foreign.MemorySegment;
import java.nio.file.Path;
import java.time.Duration;
import java.util.List;
import java.util.function.Function;

/**
 * A client of one or more task servers, Shoal's or TensorFlow's own. It is thread-safe.
 *
 * <p>Updates are queued, and take effect in order and before any later read by this client. If one
 * fails, the later ones are discarded and the next call throws. Updates still queued when the JVM
 * exits are lost, so call {@link #flush} or {@link #close} first. {@link dev.shoal} lists the
 * accepted data types.
 */
public final class Client implements AutoCloseable {
  /** A client's settings. */
  public static final class Options {
    private long connectTimeoutMs;
    private long timeoutMs;

    /** Sets how long to retry connecting to an unreachable server. The default is 20 s. */
    public Options connectTimeout(Duration timeout) {
      connectTimeoutMs = Timeouts.toMillis(timeout);
      return this;
    }

    /** Sets how long a call may block. The default is 10 min. Expiry discards queued updates. */
    public Options timeout(Duration timeout) {
      timeoutMs = Timeouts.toMillis(timeout);
      return this;
    }

    private MemorySegment toStruct(Arena arena) {
      return new Structs.Writer(Structs.CLIENT_OPTIONS, arena)
          .setLong("connect_timeout_ms", connectTimeoutMs)
          .setLong("timeout_ms", timeoutMs)
          .setStruct("interrupt", NativeLibrary.INTERRUPT)
          .struct();
    }
  }

  private final Handle handle;

  /** Connects to all ps tasks of TF_CONFIG. */
  public Client() {
    this(new Options());
  }

  public Client(Options options) {
    this(arena -> NativeClient.open(arena, null, options.toStruct(arena)));
  }

  /** Connects to "host:port" or "grpc://host:port". */
  public Client(String target) {
    this(target, new Options());
  }

  public Client(String target, Options options) {
    this(arena ->
        NativeClient.open(arena, requireNonNull(target, "target"), options.toStruct(arena)));
  }

  /** Connects to several servers. All their clients must list them in the same order. */
  public Client(List<String> targets) {
    this(targets, new Options());
  }

  public Client(List<String> targets, Options options) {
    this(arena -> NativeClient.openCluster(arena, List.copyOf(targets), options.toStruct(arena)));
  }

  private Client(Function<Arena, MemorySegment> open) {
    try (Arena arena = Arena.ofConfined()) {
      // close() waits for other threads' calls, as cancelling one would discard queued updates.
      handle = new Handle("client", open.apply(arena), _ -> {}, NativeClient::close);
    }
  }

  /** Returns the number of servers. */
  public int shardCount() {
    try (Lease lease = handle.acquire()) {
      return NativeClient.getShardCount(lease);
    }
  }

  /**
   * Returns the vector {@code name}, creating it with the value {@code initial} if it does not
   * exist. An existing variable must have the same type and length.
   */
  public Variable variable(String name, Object initial) {
    Elements value = Elements.readable(initial, "initial");
    return variable(name, value, value.count());
  }

  /**
   * Like {@link #variable(String, Object)}, with any shape. {@code initial} is in row-major order,
   * and an empty {@code shape} means a scalar.
   */
  public Variable variable(String name, Object initial, long... shape) {
    Elements value = Elements.readable(initial, "initial").requireTyped();
    return getOrCreateVariable(name, value.type, shape.clone(), value);
  }

  /**
   * Like {@link #variable(String, Object, long...)}, with zeros as the initial value. No data is
   * sent, so the variable may be larger than a Java array.
   */
  public Variable zeros(String name, DataType type, long... shape) {
    return getOrCreateVariable(name, type, shape.clone(), null);
  }

  private Variable getOrCreateVariable(String name, DataType type, long[] shape, Elements value) {
    requireNonNull(name, "name");
    try (Lease lease = handle.acquire()) {
      NativeClient.Found variable =
          NativeClient.getOrCreateVariable(lease, name, type, shape, value);
      return new Variable(handle, variable, name, type, shape);
    }
  }

  /** Returns the embedding table {@code name}, creating it if it does not exist. */
  public EmbeddingTable embeddingTable(String name, int dimension) {
    return embeddingTable(name, dimension, new EmbeddingTable.Options());
  }

  /** An existing table must have {@code dimension}, and each of the options that has been set. */
  public EmbeddingTable embeddingTable(String name, int dimension, EmbeddingTable.Options options) {
    requireNonNull(name, "name");
    try (Lease lease = handle.acquire();
        Arena arena = Arena.ofConfined()) {
      NativeClient.Found table =
          NativeEmbeddingTable.findOrCreate(lease, arena, name, options.toStruct(arena, dimension));
      return new EmbeddingTable(
          handle, table, name, NativeEmbeddingTable.getType(table.pointer()), dimension);
    }
  }

  /**
   * Saves all variables and tables of the servers, with their optimizer state. The servers write
   * {@code directory}, in TensorFlow's format, and replace its previous checkpoint atomically.
   */
  public void save(Path directory) {
    try (Lease lease = handle.acquire()) {
      NativeClient.save(lease, directory.toString());
    }
  }

  /**
   * Creates or replaces the variables and tables of a checkpoint, which any number of servers may
   * have saved, and ends {@code DATA_LOSS}. Throws {@code NOT_FOUND} if there is none.
   */
  public void restore(Path directory) {
    try (Lease lease = handle.acquire()) {
      NativeClient.restore(lease, directory.toString());
    }
  }

  /** Waits until the server has applied all previously queued updates. */
  public void flush() {
    try (Lease lease = handle.acquire()) {
      NativeClient.flush(lease);
    }
  }

  /**
   * Accepts the loss of a restarted server's variables. Until then, every call throws {@code
   * DATA_LOSS}. The variables must be created again. Without a restart, this only flushes.
   */
  public void reset() {
    try (Lease lease = handle.acquire()) {
      NativeClient.reset(lease);
    }
  }

  /** Waits for other threads' calls, then flushes. The client is closed even if that throws. */
  @Override
  public void close() {
    handle.close();
  }
}
