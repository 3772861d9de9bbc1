package dev.shoal;

import static dev.shoal.NativeLibrary.allocateString;
import static dev.shoal.ShoalException.invalidArgument;
import static java.util.Objects.requireNonNull;

import dev.shoal.CollectiveArguments.Kind;
import dev.shoal.Handle.Lease;
import java.lang.foreign.Arena;
import java.lang.foreign.MemorySegment;
import java.time.Duration;

/**
 * A process group whose collectives continue when members crash, hang or join.
 *
 * <p>All members must call the same collectives in the same order, and each call has the same
 * result on every survivor. Any thread may use a group, but the program must ensure that order.
 * Interrupting a thread that is blocked in a call aborts the group. {@link dev.shoal} lists the
 * accepted data types.
 *
 * <p>A buffer with one block per member holds them in rank order. The blocks are equal unless
 * {@code counts} gives the number of elements in each. An argument that only the root uses may be
 * null on other members.
 */
public final class Group implements AutoCloseable {
  /** The {@code peer} with which {@link #receive} accepts a message from any member. */
  public static final int ANY_SOURCE = -1;

  /** A group's settings. Unset ones come from the environment that {@code shoal run} provides. */
  public static final class Options {
    private String driver;
    private String secret;
    private String role;
    private int taskIndex;
    private int attempt;
    private String networkInterface;
    private String transport;
    private long timeoutMs;

    /** Sets the address and secret of a {@link Driver}. */
    public Options driver(String address, String secret) {
      this.driver = requireNonNull(address, "address");
      this.secret = requireNonNull(secret, "secret");
      return this;
    }

    /** Sets the task index, with the role "worker" and attempt 0. */
    public Options task(int index) {
      return task("worker", index, 0);
    }

    public Options task(String role, int index, int attempt) {
      if (index < 0 || attempt < 0) {
        throw invalidArgument(
            "index is %d and attempt is %d; neither may be negative", index, attempt);
      }
      this.role = requireNonNull(role, "role");
      this.taskIndex = index;
      this.attempt = attempt;
      return this;
    }

    /** Sets the interface, address or CIDR block on which peers connect to this member. */
    public Options networkInterface(String name) {
      networkInterface = name;
      return this;
    }

    /** Sets the transport. "tcp" disables shared memory. */
    public Options transport(String transport) {
      this.transport = transport;
      return this;
    }

    /** Sets how long to wait for a straggler. The default is the job's timeout. */
    public Options timeout(Duration timeout) {
      timeoutMs = Timeouts.toMillis(timeout);
      return this;
    }

    private MemorySegment openGroup() {
      try (Arena arena = Arena.ofConfined()) {
        return NativeGroup.open(arena, toStruct(arena));
      }
    }

    private MemorySegment toStruct(Arena arena) {
      return new Structs.Writer(Structs.GROUP_OPTIONS, arena)
          .setPointer("driver", allocateString(arena, driver))
          .setPointer("secret", allocateString(arena, secret))
          .setPointer("role", allocateString(arena, role))
          .setInt("task_index", taskIndex)
          .setInt("attempt", attempt)
          .setPointer("interface", allocateString(arena, networkInterface))
          .setPointer("transport", allocateString(arena, transport))
          .setLong("timeout_ms", timeoutMs)
          .setStruct("interrupt", NativeLibrary.INTERRUPT)
          .struct();
    }
  }

  private final Handle handle;

  /** Keeps a subgroup's parent reachable: collecting it would close it and abort the subgroup. */
  private final Group parent;

  /** Held during a collective, so that the view cannot change after the sizes are validated. */
  private final Object collectiveLock = new Object();

  /** The stack that opened the group. Null for a subgroup, which does not finish a member. */
  private final CallStack openingStack;

  private volatile Outcome view;
  private boolean hasSynced;

  /** Joins the job that started this program. Outside a job, the program is a group of one. */
  public Group() {
    this(new Options());
  }

  /**
   * Waits for a view that contains this member: the job's first or, if the job is already running,
   * that of its next sync.
   */
  public Group(Options options) {
    this(options.openGroup(), null);
  }

  private Group(MemorySegment group, Group parent) {
    this.parent = parent;
    openingStack = parent == null ? CallStack.capture() : null;
    handle = new Handle("group", group, NativeGroup::abort, NativeGroup::close);
    try (Lease lease = handle.acquire()) {
      view = NativeGroup.getView(lease.pointer());
    }
  }

  /** Returns this member's rank in the view of the last outcome. */
  public int rank() {
    return getView().rank();
  }

  public int size() {
    return getView().size();
  }

  public long epoch() {
    return getView().epoch();
  }

  /** Returns the member ids, indexed by rank. */
  public int[] members() {
    return getView().members();
  }

  /** Returns this member's id, which never changes. */
  public int member() {
    try (Lease lease = handle.acquire()) {
      return NativeGroup.getMemberId(lease.pointer());
    }
  }

  /** Returns whether the job continues when it loses a member. */
  public boolean isElastic() {
    try (Lease lease = handle.acquire()) {
      return NativeGroup.isElastic(lease.pointer());
    }
  }

  /** Sets how long this member's calls wait for a straggler. */
  public void setTimeout(Duration timeout) {
    try (Lease lease = handle.acquire()) {
      NativeGroup.setTimeout(lease.pointer(), Timeouts.toMillis(timeout));
    }
  }

  /**
   * Creates a group of the members at {@code ranks}, in that order. Exactly those members must call
   * it.
   */
  public Group subgroup(int... ranks) {
    try (Lease lease = handle.acquire()) {
      return new Group(NativeGroup.createSubgroup(lease, Elements.readable(ranks, "ranks")), this);
    }
  }

  /**
   * Marks the start of a step, the only point at which joining members enter the group and receive
   * {@code states} from a survivor. The job's first sync copies rank 0's states to all members. It
   * must be a joining member's first call.
   */
  public Outcome sync(Object... states) {
    Elements[] elements = new Elements[states.length];
    for (int i = 0; i < elements.length; i++) {
      elements[i] = Elements.writable(states[i], "an argument of sync");
    }
    synchronized (collectiveLock) {
      try (Lease lease = handle.acquire()) {
        ArgumentArena arena = lease.arena();
        if (NativeGroup.isSyncIdle(lease.pointer())) {
          // This sync transfers no state, so the arrays need not be copied.
          return runCall(lease, NativeGroup.createCall(arena, NativeGroup.SYNC));
        }
        MemorySegment[] buffers = new MemorySegment[elements.length];
        for (int i = 0; i < elements.length; i++) {
          buffers[i] = arena.prepareInput(elements[i]);
        }
        Outcome outcome = runCall(lease, NativeGroup.createSyncCall(arena, elements, buffers));
        // Only a member's first sync modifies its state.
        if (!hasSynced) {
          for (int i = 0; i < elements.length; i++) {
            elements[i].copyFromNative(buffers[i], elements[i].sizeBytes);
          }
          hasSynced = true;
        }
        return outcome;
      }
    }
  }

  public Outcome barrier() {
    synchronized (collectiveLock) {
      try (Lease lease = handle.acquire()) {
        return runCall(lease, NativeGroup.createCall(lease.arena(), NativeGroup.BARRIER));
      }
    }
  }

  /** Replaces {@code data} on every member with the elementwise sum over all members. */
  public Outcome allreduce(Object data) {
    return allreduce(data, data, Op.SUM);
  }

  public Outcome allreduce(Object data, Op op) {
    return allreduce(data, data, op);
  }

  public Outcome allreduce(Object in, Object out, Op op) {
    return runCollective(Kind.ALLREDUCE, in, out, requireNonNull(op, "op"), 0, null, null);
  }

  /** Reduces every member's {@code in} into the root's {@code out}, which may be {@code in}. */
  public Outcome reduce(Object in, Object out, Op op, int root) {
    return runCollective(Kind.REDUCE, in, out, requireNonNull(op, "op"), root, null, null);
  }

  /** Copies the root's {@code data} to all other members. */
  public Outcome broadcast(Object data, int root) {
    return runCollective(Kind.BROADCAST, data, data, null, root, null, null);
  }

  /**
   * Returns the root's {@code bytes}. Other members need not know the length, and may pass null.
   * The view may change.
   */
  public byte[] broadcastBytes(byte[] bytes, int root) {
    synchronized (collectiveLock) {
      try (Lease lease = handle.acquire()) {
        boolean isRoot = view.rank() == root;
        Elements data = isRoot ? Elements.readable(bytes, "bytes") : null;
        try {
          byte[] copy = NativeGroup.broadcastBytes(lease, data, root);
          return isRoot ? bytes : copy;
        } finally {
          view = NativeGroup.getView(lease.pointer());
        }
      }
    }
  }

  /** Copies every member's {@code in} into a block of every member's {@code out}. */
  public Outcome allgather(Object in, Object out) {
    return allgather(in, out, null);
  }

  public Outcome allgather(Object in, Object out, int[] counts) {
    return runCollective(Kind.ALLGATHER, in, out, null, 0, null, counts);
  }

  /**
   * Reduces every member's {@code in}, and stores block r of the result in rank r's {@code out}.
   */
  public Outcome reduceScatter(Object in, Object out, Op op) {
    return reduceScatter(in, out, op, null);
  }

  public Outcome reduceScatter(Object in, Object out, Op op, int[] counts) {
    return runCollective(Kind.REDUCE_SCATTER, in, out, requireNonNull(op, "op"), 0, counts, null);
  }

  /** Copies every member's {@code in} into a block of the root's {@code out}. */
  public Outcome gather(Object in, Object out, int root) {
    return gather(in, out, root, null);
  }

  public Outcome gather(Object in, Object out, int root, int[] counts) {
    return runCollective(Kind.GATHER, in, out, null, root, null, counts);
  }

  /** Copies block r of the root's {@code in} to rank r's {@code out}. */
  public Outcome scatter(Object in, Object out, int root) {
    return scatter(in, out, root, null);
  }

  public Outcome scatter(Object in, Object out, int root, int[] counts) {
    return runCollective(Kind.SCATTER, in, out, null, root, counts, null);
  }

  /** Copies block r of rank s's {@code in} to block s of rank r's {@code out}. */
  public Outcome alltoall(Object in, Object out) {
    return alltoall(in, out, null, null);
  }

  public Outcome alltoall(Object in, Object out, int[] inCounts, int[] outCounts) {
    return runCollective(Kind.ALLTOALL, in, out, null, 0, inCounts, outCounts);
  }

  /**
   * Sends {@code data} to the member at rank {@code peer}. Messages between two members arrive in
   * order for each tag, independently of collectives. A large send blocks until the matching
   * receive.
   */
  public void send(Object data, int peer, long tag) {
    Elements message = Elements.readable(data, "data");
    try (Lease lease = handle.acquire()) {
      NativeGroup.send(lease, lease.arena().prepareInput(message), message.sizeBytes, peer, tag);
    }
  }

  /**
   * Receives a message from rank {@code peer}. One that is longer than {@code out} throws {@code
   * INVALID_ARGUMENT} and remains available to a later receive.
   */
  public Receipt receive(Object out, int peer, long tag) {
    Elements destination = Elements.writable(out, "out");
    try (Lease lease = handle.acquire()) {
      MemorySegment buffer = lease.arena().prepareOutput(destination);
      Receipt receipt = NativeGroup.receive(lease, buffer, destination.sizeBytes, peer, tag);
      destination.copyFromNative(buffer, receipt.sizeBytes());
      return receipt;
    }
  }

  /**
   * Fails all current and future calls with {@code CANCELLED}. The other members see this member as
   * lost.
   */
  public void abort() {
    try (Lease lease = handle.acquire()) {
      NativeGroup.abort(lease.pointer());
    }
  }

  /**
   * Leaves the group. Aborts it instead if an exception is leaving the block that closes it, or if
   * another thread is in a call. Subgroups must be closed separately.
   */
  @Override
  public void close() {
    try (Lease lease = handle.tryAcquire()) {
      if (lease != null
          && openingStack != null
          && CallStack.capture().isUnwindingSince(openingStack)) {
        NativeGroup.abort(lease.pointer());
      }
    }
    handle.close();
  }

  private Outcome getView() {
    handle.checkOpen();
    return view;
  }

  /** {@code op} is null for a collective that does not reduce. */
  private Outcome runCollective(
      Kind kind, Object input, Object output, Op op, int root, int[] inCounts, int[] outCounts) {
    synchronized (collectiveLock) {
      try (Lease lease = handle.acquire()) {
        ArgumentArena arena = lease.arena();
        var arguments =
            new CollectiveArguments(kind, view, root, input, output, inCounts, outCounts);
        Elements in = op == null ? arguments.in : arguments.in.requireTyped();
        Elements out = arguments.out;
        MemorySegment inBuffer = in == null ? MemorySegment.NULL : arena.prepareInput(in);
        // libshoal reads the data of a broadcast from the root's output buffer.
        MemorySegment outBuffer = out == null || out == in ? inBuffer : arena.prepareOutput(out);
        MemorySegment call =
            NativeGroup.createCollectiveCall(arena, kind, arguments, op, root, inBuffer, outBuffer);
        Outcome outcome = runCall(lease, call);
        if (out != null) {
          out.copyFromNative(outBuffer, out.sizeBytes);
        }
        return outcome;
      }
    }
  }

  /** Runs a {@code shoal_group_call} and updates {@link #view}, even if the call fails. */
  private Outcome runCall(Lease lease, MemorySegment call) {
    Outcome previousView = view;
    try {
      Outcome outcome = NativeGroup.run(lease, call, previousView);
      if (outcome != previousView) {
        view = outcome.withoutMembershipChanges();
      }
      return outcome;
    } catch (ShoalException e) {
      view = NativeGroup.getView(lease.pointer());
      throw e;
    }
  }
}
