package dev.shoal;

import static dev.shoal.NativeLibrary.allocateString;
import static dev.shoal.NativeLibrary.allocateStrings;
import static java.util.Objects.requireNonNull;

import dev.shoal.Handle.Lease;
import java.lang.foreign.Arena;
import java.lang.foreign.MemorySegment;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;

/**
 * A task server that speaks TensorFlow's gRPC protocol. It is thread-safe, and many may share a
 * JVM.
 *
 * <pre>{@code
 * try (Server server = new Server(serverDef.toByteArray())) {
 *   server.start();
 *   server.join();
 * }
 * }</pre>
 */
public final class Server implements AutoCloseable {
  /** The engine that executes a server's ops. */
  public enum Engine {
    /** Native for the job "ps". For other jobs TensorFlow's if libtensorflow is found. */
    AUTO,
    NATIVE,
    TENSORFLOW
  }

  /** The flags of {@code shoal serve}. */
  public static final class Options {
    private Engine engine = Engine.AUTO;
    private String libtensorflow;
    private final List<String> allow = new ArrayList<>();
    private final List<String> allowDirs = new ArrayList<>();
    private final List<String> allowUsers = new ArrayList<>();

    public Options engine(Engine engine) {
      this.engine = requireNonNull(engine, "engine");
      return this;
    }

    /**
     * Sets the library's path. The default is SHOAL_LIBTENSORFLOW, Python's copy, or the system's.
     */
    public Options libtensorflow(Path file) {
      libtensorflow = file.toString();
      return this;
    }

    /** Adds a CIDR block, address or host besides the cluster, all of whose users may connect. */
    public Options allow(String peers) {
      allow.add(requireNonNull(peers, "peers"));
      return this;
    }

    /** Adds a Unix user who may connect, besides the JVM's own: a name or a decimal id. */
    public Options allowUser(String user) {
      allowUsers.add(requireNonNull(user, "user"));
      return this;
    }

    /** Adds a directory or URI prefix for checkpoints, besides the working directory. */
    public Options allowDir(String directory) {
      allowDirs.add(requireNonNull(directory, "directory"));
      return this;
    }

    private MemorySegment toStruct(Arena arena) {
      return new Structs.Writer(Structs.SERVER_OPTIONS, arena)
          .setInt("engine", engine.ordinal())
          .setPointer("libtensorflow", allocateString(arena, libtensorflow))
          .setPointer("allow", allocateStrings(arena, allow))
          .setLong("allow_count", allow.size())
          .setPointer("allow_dirs", allocateStrings(arena, allowDirs))
          .setLong("allow_dir_count", allowDirs.size())
          .struct();
    }
  }

  /** Keeps running servers reachable, so that, like threads, they are never collected. */
  private static final Set<Handle> RUNNING_SERVERS = ConcurrentHashMap.newKeySet();

  private final Handle handle;

  /** Makes a start or stop atomic with its update of {@link #RUNNING_SERVERS}. */
  private final Object lifecycleLock = new Object();

  /** Creates a server, not yet started, from a serialized {@code tensorflow.ServerDef}. */
  public Server(byte[] serverDef) {
    this(serverDef, new Options());
  }

  public Server(byte[] serverDef, Options options) {
    if (serverDef == null) {
      throw ShoalException.invalidArgument("serverDef is null");
    }
    MemorySegment server;
    try (Arena arena = Arena.ofConfined()) {
      server = NativeServer.create(arena, serverDef, options.toStruct(arena));
    }
    this(server, options);
  }

  private Server(MemorySegment server, Options options) {
    handle = new Handle("server", server, NativeServer::stop, NativeServer::free);
    try (Arena arena = Arena.ofConfined()) {
      for (String user : options.allowUsers) {
        NativeServer.allowUser(arena, server, user);
      }
    } catch (RuntimeException e) {
      handle.close();
      throw e;
    }
  }

  /**
   * Creates a server, not yet started, from a cluster such as {@code {"ps": ["a:2222"]}} or a whole
   * TF_CONFIG. A null job name or a negative index is taken from TF_CONFIG's "task", or else is the
   * only one that the cluster has.
   */
  public static Server fromJson(String cluster, String jobName, int taskIndex, Options options) {
    requireNonNull(cluster, "cluster");
    try (Arena arena = Arena.ofConfined()) {
      return new Server(
          NativeServer.createFromJson(arena, cluster, jobName, taskIndex, options.toStruct(arena)),
          options);
    }
  }

  /** Starts serving on background threads. A stopped server restarts with no variables. */
  public void start() {
    synchronized (lifecycleLock) {
      try (Lease lease = handle.acquire()) {
        NativeServer.start(lease.pointer());
        RUNNING_SERVERS.add(handle);
      }
    }
  }

  /** Fails the RPCs in flight, releases the port and the variables, and wakes {@link #join}. */
  public void stop() {
    synchronized (lifecycleLock) {
      try (Lease lease = handle.acquire()) {
        NativeServer.stop(lease.pointer());
        RUNNING_SERVERS.remove(handle);
      }
    }
  }

  /**
   * Waits until the server is stopped or closed. Returns immediately if it is not running.
   *
   * @throws ShoalException if the engine exits unexpectedly, or {@code CANCELLED} on an interrupt
   */
  public void join() {
    try (Lease lease = handle.acquire()) {
      NativeServer.join(lease.pointer());
    }
  }

  /** Returns "grpc://HOST:PORT". If the definition has port 0, the first start picks a port. */
  public String target() {
    try (Lease lease = handle.acquire()) {
      return NativeServer.getTarget(lease.pointer());
    }
  }

  /** Returns the engine in use, which is never {@code AUTO}. */
  public Engine engine() {
    try (Lease lease = handle.acquire()) {
      return NativeServer.getEngine(lease.pointer());
    }
  }

  /** Stops and frees the server. Threads blocked in {@link #join} return. */
  @Override
  public void close() {
    handle.close();
    RUNNING_SERVERS.remove(handle);
  }
}
