package dev.shoal;

import static dev.shoal.NativeLibrary.allocateString;
import static dev.shoal.ShoalException.invalidArgument;

import dev.shoal.Handle.Lease;
import java.lang.foreign.Arena;
import java.lang.foreign.MemorySegment;
import java.nio.file.Path;
import java.time.Duration;

/**
 * A driver for a program that starts its own tasks, as Spark does. Each task passes its address and
 * secret to {@link Group.Options#driver}. The driver does not restart tasks. It is thread-safe.
 */
public final class Driver implements AutoCloseable {
  /** A driver's settings. */
  public static final class Options {
    private int minSize;
    private String listen;
    private String secret;
    private String directory;
    private long heartbeatTimeoutMs;
    private long timeoutMs;
    private long startTimeoutMs;

    /** Makes the group elastic. It starts at this size once no member has joined for 2 s. */
    public Options minSize(int minSize) {
      this.minSize = checkSize("minSize", minSize);
      return this;
    }

    /**
     * Sets the listen address, "host:port". Port 0 picks a free port. The default is "127.0.0.1:0".
     */
    public Options listen(String address) {
      listen = address;
      return this;
    }

    /** Sets the secret that members authenticate with. The default is random. */
    public Options secret(String secret) {
      this.secret = secret;
      return this;
    }

    /** Sets an existing directory for the events, status and report. The default is none. */
    public Options directory(Path directory) {
      this.directory = directory.toString();
      return this;
    }

    /** Sets how long a member may miss heartbeats before it is evicted. The default is 30 s. */
    public Options heartbeatTimeout(Duration timeout) {
      heartbeatTimeoutMs = Timeouts.toMillis(timeout);
      return this;
    }

    /** Sets how long members wait for a straggler. The default is 10 min. */
    public Options timeout(Duration timeout) {
      timeoutMs = Timeouts.toMillis(timeout);
      return this;
    }

    /** Sets how long a group below its minimum size waits for members. The default is 10 min. */
    public Options startTimeout(Duration timeout) {
      startTimeoutMs = Timeouts.toMillis(timeout);
      return this;
    }

    private MemorySegment toStruct(Arena arena, int size) {
      return new Structs.Writer(Structs.DRIVER_OPTIONS, arena)
          .setInt("size", size)
          .setInt("min_size", minSize)
          .setPointer("listen", allocateString(arena, listen))
          .setPointer("secret", allocateString(arena, secret))
          .setPointer("directory", allocateString(arena, directory))
          .setLong("heartbeat_timeout_ms", heartbeatTimeoutMs)
          .setLong("timeout_ms", timeoutMs)
          .setLong("start_timeout_ms", startTimeoutMs)
          .struct();
    }
  }

  private final Handle handle;
  private final CallStack openingStack = CallStack.capture();

  /** Listens for {@code size} members. */
  public Driver(int size) {
    this(size, new Options());
  }

  /** Listens for {@code size} members or, if the group is elastic, for at most that many. */
  public Driver(int size, Options options) {
    checkSize("size", size);
    try (Arena arena = Arena.ofConfined()) {
      MemorySegment driver = NativeDriver.open(arena, options.toStruct(arena, size));
      handle = new Handle("driver", driver, _ -> {}, NativeDriver::close);
    }
  }

  private static int checkSize(String name, int size) {
    if (size < 1) {
      throw invalidArgument("%s is %d, expected at least 1", name, size);
    }
    return size;
  }

  /** Returns the numeric "host:port" on which the driver listens. */
  public String address() {
    try (Lease lease = handle.acquire()) {
      return NativeDriver.getAddress(lease.pointer());
    }
  }

  /** Returns the secret that members authenticate with. */
  public String secret() {
    try (Lease lease = handle.acquire()) {
      return NativeDriver.getSecret(lease.pointer());
    }
  }

  /**
   * Waits until members have joined and all have left.
   *
   * @throws ShoalException the job's failure, or {@code DEADLINE_EXCEEDED} if no member joined
   *     within the start timeout
   */
  public void join() {
    try (Lease lease = handle.acquire()) {
      NativeDriver.awaitCompletion(lease.pointer());
    }
  }

  /** Aborts the job. Its members' calls fail with {@code CANCELLED}. */
  public void abort() {
    try (Lease lease = handle.acquire()) {
      NativeDriver.abort(lease.pointer());
    }
  }

  /**
   * Waits until the current members have left, and frees the driver. It does not wait for members
   * that have not joined. An interrupt aborts the job, as does an exception that is leaving the
   * block that closes the driver.
   */
  @Override
  public void close() {
    // The wait precedes handle.close(), so that another thread can still call abort().
    try (Lease lease = handle.tryAcquire()) {
      if (lease != null) {
        if (CallStack.capture().isUnwindingSince(openingStack)) {
          NativeDriver.abort(lease.pointer());
        }
        awaitMembers(lease.pointer());
      }
    }
    handle.close();
  }

  private static void awaitMembers(MemorySegment driver) {
    NativeDriver.drain(driver);
    try {
      NativeDriver.awaitCompletion(driver);
    } catch (ShoalException e) {
      // Only join() reports the job's failure.
      if (e.code() == Code.CANCELLED) {
        NativeDriver.abort(driver);
      }
    }
  }
}
