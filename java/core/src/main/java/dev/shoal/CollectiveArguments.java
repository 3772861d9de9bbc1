package dev.shoal;

import static dev.shoal.ShoalException.invalidArgument;

import java.util.Arrays;

/** The arguments of a collective, validated so that libshoal stays within the caller's memory. */
final class CollectiveArguments {
  /** Which members supply a buffer, and whether it holds one block per member. */
  enum BufferUse {
    ALL,
    ALL_BLOCKS,
    ROOT,
    ROOT_BLOCKS,
    NON_ROOT;

    boolean isUsed(boolean isRoot) {
      return switch (this) {
        case ALL, ALL_BLOCKS -> true;
        case ROOT, ROOT_BLOCKS -> isRoot;
        case NON_ROOT -> !isRoot;
      };
    }

    boolean hasBlocks() {
      return this == ALL_BLOCKS || this == ROOT_BLOCKS;
    }
  }

  /** The collectives that operate on elements. */
  enum Kind {
    ALLREDUCE(1, BufferUse.ALL, BufferUse.ALL),
    REDUCE(2, BufferUse.ALL, BufferUse.ROOT),
    BROADCAST(3, BufferUse.ROOT, BufferUse.NON_ROOT),
    ALLGATHER(5, BufferUse.ALL, BufferUse.ALL_BLOCKS),
    REDUCE_SCATTER(6, BufferUse.ALL_BLOCKS, BufferUse.ALL),
    GATHER(7, BufferUse.ALL, BufferUse.ROOT_BLOCKS),
    SCATTER(8, BufferUse.ROOT_BLOCKS, BufferUse.ALL),
    ALLTOALL(9, BufferUse.ALL_BLOCKS, BufferUse.ALL_BLOCKS);

    /** The {@code shoal_call_kind}. */
    final int nativeValue;

    final BufferUse input;
    final BufferUse output;

    Kind(int nativeValue, BufferUse input, BufferUse output) {
      this.nativeValue = nativeValue;
      this.input = input;
      this.output = output;
    }

    /** Bytes that are not reduced count as uint8, so a byte[] matches a ByteBuffer and C bytes. */
    DataType typeOf(Elements elements) {
      boolean isReduction = this == ALLREDUCE || this == REDUCE || this == REDUCE_SCATTER;
      return elements.type == DataType.INT8 && !isReduction ? DataType.UINT8 : elements.type;
    }
  }

  /** Null if this member supplies no input. */
  final Elements in;

  /** Null if this member receives no output. */
  final Elements out;

  /** Elements per rank in {@link #in}; null if the blocks are equal or it is unused. */
  final long[] inCounts;

  /** Elements per rank in {@link #out}; null if the blocks are equal or it is unused. */
  final long[] outCounts;

  final DataType type;

  /** The number of elements in a single block, or in each equal block. */
  final long count;

  CollectiveArguments(
      Kind kind,
      Outcome view,
      int root,
      Object input,
      Object output,
      int[] inputCounts,
      int[] outputCounts) {
    boolean isRoot = view.rank() == root;
    String inName = input == output ? "data" : "in";
    String outName = input == output ? "data" : "out";
    out = kind.output.isUsed(isRoot) ? Elements.writable(output, outName) : null;
    if (!kind.input.isUsed(isRoot)) {
      in = null;
    } else {
      in = input == output && out != null ? out : Elements.readable(input, inName);
    }
    type = kind.typeOf(in != null ? in : out);
    if (out != null && kind.typeOf(out) != type) {
      throw invalidArgument("in has type %s, but out has type %s", in.type, out.type);
    }

    if (kind == Kind.ALLTOALL) {
      count = (inputCounts == null ? in : out).count() / view.size();
    } else {
      count = (in == null || kind.input.hasBlocks() ? out : in).count();
    }
    inCounts = in == null ? null : checkCounts(inName, in, kind.input, view.size(), inputCounts);
    outCounts =
        out == null ? null : checkCounts(outName, out, kind.output, view.size(), outputCounts);
  }

  /** Checks the length of {@code elements}. Returns {@code counts} widened to size_t, or null. */
  private long[] checkCounts(
      String name, Elements elements, BufferUse use, int groupSize, int[] counts) {
    long expectedCount = use.hasBlocks() ? count * groupSize : count;
    long[] widenedCounts = null;
    if (counts != null) {
      widenedCounts = new long[counts.length];
      expectedCount = 0;
      boolean isValid = counts.length == groupSize;
      for (int rank = 0; rank < counts.length; rank++) {
        widenedCounts[rank] = counts[rank];
        expectedCount += widenedCounts[rank];
        isValid &= widenedCounts[rank] >= 0;
      }
      if (!isValid) {
        throw invalidArgument(
            "the counts of %s are %s, expected a non-negative count for each of %d members",
            name, Arrays.toString(widenedCounts), groupSize);
      }
    }
    if (elements.count() != expectedCount) {
      throw invalidArgument(
          "%s has %d elements, expected %d", name, elements.count(), expectedCount);
    }
    return widenedCounts;
  }
}
