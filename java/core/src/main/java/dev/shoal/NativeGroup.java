package dev.shoal;

import static dev.shoal.NativeLibrary.invoke;
import static dev.shoal.NativeLibrary.invokeChecked;
import static dev.shoal.NativeLibrary.invokeVoid;
import static dev.shoal.NativeLibrary.link;
import static dev.shoal.NativeLibrary.linkFallible;
import static dev.shoal.NativeLibrary.linkVoid;
import static dev.shoal.NativeLibrary.toException;
import static dev.shoal.NativeLibrary.tryInvoke;
import static dev.shoal.Structs.offsetOf;
import static java.lang.foreign.ValueLayout.ADDRESS;
import static java.lang.foreign.ValueLayout.JAVA_BOOLEAN;
import static java.lang.foreign.ValueLayout.JAVA_BYTE;
import static java.lang.foreign.ValueLayout.JAVA_INT;
import static java.lang.foreign.ValueLayout.JAVA_LONG;

import dev.shoal.Handle.Lease;
import java.lang.foreign.Arena;
import java.lang.foreign.MemorySegment;
import java.lang.invoke.MethodHandle;

/** Binds include/shoal/group.h. See {@link NativeLibrary}. */
@SuppressWarnings("restricted")
final class NativeGroup {
  // The values of shoal_call_kind that are not in CollectiveArguments.Kind.
  static final int BARRIER = 0;
  static final int BROADCAST_BYTES = 4;
  static final int SYNC = 10;

  private static final MethodHandle SHOAL_GROUP_OPEN =
      linkFallible("shoal_group_open", ADDRESS, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_GROUP_SUBGROUP =
      linkFallible("shoal_group_subgroup", ADDRESS, ADDRESS, JAVA_INT, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_GROUP_SET_TIMEOUT =
      linkVoid("shoal_group_set_timeout", ADDRESS, JAVA_LONG);
  private static final MethodHandle SHOAL_GROUP_ABORT = linkVoid("shoal_group_abort", ADDRESS);
  private static final MethodHandle SHOAL_GROUP_CLOSE = linkVoid("shoal_group_close", ADDRESS);
  private static final MethodHandle SHOAL_GROUP_RANK = link("shoal_group_rank", JAVA_INT, ADDRESS);
  private static final MethodHandle SHOAL_GROUP_SIZE = link("shoal_group_size", JAVA_INT, ADDRESS);
  private static final MethodHandle SHOAL_GROUP_EPOCH =
      link("shoal_group_epoch", JAVA_LONG, ADDRESS);
  private static final MethodHandle SHOAL_GROUP_MEMBERS =
      link("shoal_group_members", ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_GROUP_MEMBER =
      link("shoal_group_member", JAVA_INT, ADDRESS);
  private static final MethodHandle SHOAL_GROUP_IS_ELASTIC =
      link("shoal_group_is_elastic", JAVA_BOOLEAN, ADDRESS);
  private static final MethodHandle SHOAL_SYNC_IS_IDLE =
      link("shoal_sync_is_idle", JAVA_BOOLEAN, ADDRESS);
  private static final MethodHandle SHOAL_GROUP_RUN =
      linkFallible("shoal_group_run", ADDRESS, ADDRESS, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_SEND =
      linkFallible("shoal_send", ADDRESS, ADDRESS, JAVA_LONG, JAVA_INT, JAVA_LONG, ADDRESS);
  private static final MethodHandle SHOAL_RECEIVE =
      linkFallible(
          "shoal_receive", ADDRESS, ADDRESS, JAVA_LONG, JAVA_INT, JAVA_LONG, ADDRESS, ADDRESS);

  private static final long CALL_KIND = offsetOf(Structs.GROUP_CALL, "kind");
  private static final long CALL_DTYPE = offsetOf(Structs.GROUP_CALL, "dtype");
  private static final long CALL_OP = offsetOf(Structs.GROUP_CALL, "op");
  private static final long CALL_ROOT = offsetOf(Structs.GROUP_CALL, "root");
  private static final long CALL_IN = offsetOf(Structs.GROUP_CALL, "in");
  private static final long CALL_OUT = offsetOf(Structs.GROUP_CALL, "out");
  private static final long CALL_COUNT = offsetOf(Structs.GROUP_CALL, "count");
  private static final long CALL_IN_COUNTS = offsetOf(Structs.GROUP_CALL, "in_counts");
  private static final long CALL_OUT_COUNTS = offsetOf(Structs.GROUP_CALL, "out_counts");
  private static final long CALL_STATES = offsetOf(Structs.GROUP_CALL, "states");

  private static final long OUTCOME_EPOCH = offsetOf(Structs.OUTCOME, "epoch");
  private static final long OUTCOME_RANK = offsetOf(Structs.OUTCOME, "rank");
  private static final long OUTCOME_SIZE = offsetOf(Structs.OUTCOME, "size");
  private static final long OUTCOME_MEMBERS = offsetOf(Structs.OUTCOME, "members");
  private static final long OUTCOME_LOST_COUNT = offsetOf(Structs.OUTCOME, "lost_count");
  private static final long OUTCOME_LOST = offsetOf(Structs.OUTCOME, "lost");
  private static final long OUTCOME_JOINED_COUNT = offsetOf(Structs.OUTCOME, "joined_count");
  private static final long OUTCOME_SOURCE = offsetOf(Structs.OUTCOME, "source");
  private static final long OUTCOME_COUNT = offsetOf(Structs.OUTCOME, "count");
  private static final long OUTCOME_BYTES = offsetOf(Structs.OUTCOME, "bytes");

  private static final long STATE_DATA = offsetOf(Structs.STATE, "data");
  private static final long STATE_SIZE_BYTES = offsetOf(Structs.STATE, "size_bytes");

  private NativeGroup() {}

  /** Joins a group with a {@code shoal_group_options}, and returns it. */
  static MemorySegment open(Arena arena, MemorySegment options) {
    MemorySegment out = arena.allocate(ADDRESS);
    invokeChecked(error -> (int) SHOAL_GROUP_OPEN.invokeExact(options, out, error));
    return out.get(ADDRESS, 0);
  }

  static MemorySegment createSubgroup(Lease group, Elements ranks) {
    MemorySegment array = group.arena().prepareInput(ranks);
    int count = (int) ranks.count();
    MemorySegment out = group.arena().allocateStruct(ADDRESS);
    invokeChecked(
        group.arena().error(),
        error -> (int) SHOAL_GROUP_SUBGROUP.invokeExact(group.pointer(), array, count, out, error));
    return out.get(ADDRESS, 0);
  }

  static void setTimeout(MemorySegment group, long timeoutMs) {
    invokeVoid(() -> {
      SHOAL_GROUP_SET_TIMEOUT.invokeExact(group, timeoutMs);
    });
  }

  static void abort(MemorySegment group) {
    invokeVoid(() -> {
      SHOAL_GROUP_ABORT.invokeExact(group);
    });
  }

  static void close(MemorySegment group) {
    invokeVoid(() -> {
      SHOAL_GROUP_CLOSE.invokeExact(group);
    });
  }

  /** Returns the view of the last outcome, with no lost or joined members. */
  static Outcome getView(MemorySegment group) {
    return invoke(() -> {
      long epoch = (long) SHOAL_GROUP_EPOCH.invokeExact(group);
      int rank = (int) SHOAL_GROUP_RANK.invokeExact(group);
      int size = (int) SHOAL_GROUP_SIZE.invokeExact(group);
      MemorySegment members = (MemorySegment) SHOAL_GROUP_MEMBERS.invokeExact(group);
      return new Outcome(epoch, rank, readMemberIds(members, size), new int[0], 0);
    });
  }

  static int getMemberId(MemorySegment group) {
    return invoke(() -> (int) SHOAL_GROUP_MEMBER.invokeExact(group));
  }

  static boolean isElastic(MemorySegment group) {
    return invoke(() -> (boolean) SHOAL_GROUP_IS_ELASTIC.invokeExact(group));
  }

  static boolean isSyncIdle(MemorySegment group) {
    return invoke(() -> (boolean) SHOAL_SYNC_IS_IDLE.invokeExact(group));
  }

  /** Returns a {@code shoal_group_call} of {@code kind} whose other fields are zero. */
  static MemorySegment createCall(ArgumentArena arena, int kind) {
    MemorySegment call = arena.allocateStruct(Structs.GROUP_CALL);
    call.set(JAVA_INT, CALL_KIND, kind);
    return call;
  }

  /** Returns a {@code shoal_group_call} for a collective. {@code op} is null unless it reduces. */
  static MemorySegment createCollectiveCall(
      ArgumentArena arena,
      CollectiveArguments.Kind kind,
      CollectiveArguments arguments,
      Op op,
      int root,
      MemorySegment in,
      MemorySegment out) {
    MemorySegment call = createCall(arena, kind.nativeValue);
    call.set(JAVA_INT, CALL_DTYPE, arguments.type.nativeValue);
    call.set(JAVA_INT, CALL_OP, op == null ? 0 : op.ordinal());
    call.set(JAVA_INT, CALL_ROOT, root);
    call.set(ADDRESS, CALL_IN, in);
    call.set(ADDRESS, CALL_OUT, out);
    call.set(JAVA_LONG, CALL_COUNT, arguments.count);
    call.set(ADDRESS, CALL_IN_COUNTS, arena.prepareInput(arguments.inCounts));
    call.set(ADDRESS, CALL_OUT_COUNTS, arena.prepareInput(arguments.outCounts));
    return call;
  }

  /** Returns a {@code shoal_group_call} for a sync. {@code buffers[i]} holds {@code states[i]}. */
  static MemorySegment createSyncCall(
      ArgumentArena arena, Elements[] states, MemorySegment[] buffers) {
    long stride = Structs.STATE.byteSize();
    MemorySegment array = arena.allocateBuffer(states.length * stride);
    for (int i = 0; i < states.length; i++) {
      array.set(ADDRESS, i * stride + STATE_DATA, buffers[i]);
      array.set(JAVA_LONG, i * stride + STATE_SIZE_BYTES, states[i].sizeBytes);
    }
    MemorySegment call = createCall(arena, SYNC);
    call.set(ADDRESS, CALL_STATES, array);
    call.set(JAVA_LONG, CALL_COUNT, states.length);
    return call;
  }

  /**
   * Runs {@code call} and returns its outcome. If that has the epoch of {@code view} and no lost or
   * joined members, the result is {@code view} itself, which saves an allocation on most calls.
   */
  static Outcome run(Lease group, MemorySegment call, Outcome view) {
    MemorySegment outcome = runCall(group, call);
    boolean isUnchanged =
        outcome.get(JAVA_LONG, OUTCOME_EPOCH) == view.epoch()
            && outcome.get(JAVA_INT, OUTCOME_LOST_COUNT) == 0
            && outcome.get(JAVA_INT, OUTCOME_JOINED_COUNT) == 0;
    return isUnchanged ? view : readOutcome(outcome);
  }

  /** Returns the root's bytes, or null on the root. {@code data} is null on other members. */
  static byte[] broadcastBytes(Lease group, Elements data, int root) {
    MemorySegment call = createCall(group.arena(), BROADCAST_BYTES);
    call.set(JAVA_INT, CALL_DTYPE, DataType.UINT8.nativeValue);
    call.set(JAVA_INT, CALL_ROOT, root);
    if (data != null) {
      call.set(ADDRESS, CALL_IN, group.arena().prepareInput(data));
      call.set(JAVA_LONG, CALL_COUNT, data.sizeBytes);
    }
    MemorySegment outcome = runCall(group, call);
    MemorySegment bytes = outcome.get(ADDRESS, OUTCOME_BYTES);
    try {
      return data != null ? null : readBytes(bytes, outcome.get(JAVA_LONG, OUTCOME_COUNT));
    } finally {
      NativeMemory.free(bytes);
    }
  }

  static void send(Lease group, MemorySegment buffer, long sizeBytes, int peer, long tag) {
    invokeChecked(
        group.arena().error(),
        error ->
            (int) SHOAL_SEND.invokeExact(group.pointer(), buffer, sizeBytes, peer, tag, error));
  }

  static Receipt receive(Lease group, MemorySegment buffer, long sizeBytes, int peer, long tag) {
    MemorySegment outcome = group.arena().allocateStruct(Structs.OUTCOME);
    invokeChecked(
        group.arena().error(),
        error ->
            (int)
                SHOAL_RECEIVE.invokeExact(
                    group.pointer(), buffer, sizeBytes, peer, tag, outcome, error));
    return new Receipt(
        outcome.get(JAVA_INT, OUTCOME_SOURCE), outcome.get(JAVA_LONG, OUTCOME_COUNT));
  }

  /** Runs {@code call} and returns its {@code shoal_outcome}, or throws. */
  private static MemorySegment runCall(Lease group, MemorySegment call) {
    MemorySegment outcome = group.arena().allocateStruct(Structs.OUTCOME);
    if (tryInvoke(
        group.arena().error(),
        error -> (int) SHOAL_GROUP_RUN.invokeExact(group.pointer(), call, outcome, error))) {
      return outcome;
    }
    // The outcome is still zero if the call was rejected before it was issued.
    boolean hasOutcome = outcome.get(JAVA_INT, OUTCOME_SIZE) > 0;
    throw toException(group.arena().error(), hasOutcome ? readOutcome(outcome) : null);
  }

  private static Outcome readOutcome(MemorySegment outcome) {
    return new Outcome(
        outcome.get(JAVA_LONG, OUTCOME_EPOCH),
        outcome.get(JAVA_INT, OUTCOME_RANK),
        readMemberIds(outcome.get(ADDRESS, OUTCOME_MEMBERS), outcome.get(JAVA_INT, OUTCOME_SIZE)),
        readMemberIds(
            outcome.get(ADDRESS, OUTCOME_LOST), outcome.get(JAVA_INT, OUTCOME_LOST_COUNT)),
        outcome.get(JAVA_INT, OUTCOME_JOINED_COUNT));
  }

  private static int[] readMemberIds(MemorySegment pointer, int count) {
    return pointer.reinterpret(count * JAVA_INT.byteSize()).toArray(JAVA_INT);
  }

  private static byte[] readBytes(MemorySegment pointer, long sizeBytes) {
    if (sizeBytes > Integer.MAX_VALUE) {
      throw new ShoalException(
          Code.RESOURCE_EXHAUSTED,
          "the root sent " + sizeBytes + " bytes, which exceeds the maximum array length",
          null);
    }
    byte[] bytes = new byte[(int) sizeBytes];
    MemorySegment.copy(pointer.reinterpret(sizeBytes), JAVA_BYTE, 0, bytes, 0, bytes.length);
    return bytes;
  }
}
