package dev.shoal;

import static dev.shoal.Fixtures.assertInvalid;
import static dev.shoal.Fixtures.directBytes;
import static dev.shoal.Fixtures.directFloats;
import static dev.shoal.Fixtures.readContents;
import static dev.shoal.Fixtures.runInGroup;
import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;

import java.lang.foreign.Arena;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.DoubleBuffer;
import java.nio.FloatBuffer;
import java.nio.IntBuffer;
import java.nio.ShortBuffer;
import java.util.Arrays;
import java.util.List;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;

class CollectiveTest {
  @Test
  void reducesEveryArrayType() {
    runInGroup(
        3,
        group -> {
          int value = group.rank() + 1;
          float[] floats = {value, -value};
          double[] doubles = {value};
          long[] longs = {value * (1L << 40)};
          int[] ints = {value + 1};
          short[] shorts = {(short) -value};
          char[] chars = {(char) (value * 20_000)};
          byte[] bytes = {(byte) (value - 2)};
          boolean[] flags = {value == 2, false};
          assertArrayEquals(group.members(), group.allreduce(floats).members());
          group.allreduce(doubles, Op.AVG);
          group.allreduce(longs, Op.XOR);
          group.allreduce(ints, Op.PRODUCT);
          group.allreduce(shorts, Op.AND);
          group.allreduce(chars, Op.MAX);
          group.allreduce(bytes, Op.MIN);
          group.allreduce(flags, Op.OR);
          assertArrayEquals(new float[] {6, -6}, floats);
          assertEquals(2, doubles[0]);
          assertEquals(0, longs[0]);
          assertEquals(24, ints[0]);
          assertEquals(-4, shorts[0]);
          assertEquals(60_000, chars[0]);
          assertEquals(-1, bytes[0]);
          assertArrayEquals(new boolean[] {true, false}, flags);
        });
  }

  @Test
  void reducesTypesWithoutAJavaPrimitive() {
    runInGroup(
        2,
        group -> {
          short[] halves = {0x3c00, 0x3f80}; // One, as float16 and as bfloat16.
          group.allreduce(DataType.FLOAT16.of(ShortBuffer.wrap(halves, 0, 1)));
          group.allreduce(DataType.BFLOAT16.of(ShortBuffer.wrap(halves, 1, 1)));
          assertArrayEquals(new short[] {0x4000, 0x4000}, halves);

          int[] unsigned = {-group.rank()};
          group.allreduce(DataType.UINT32.of(unsigned), Op.MAX);
          assertEquals(-1, unsigned[0]);

          ByteBuffer unaligned = directBytes(17).putDouble(1, 1.5).putDouble(9, -2);
          unaligned.position(1);
          group.allreduce(DataType.COMPLEX128.of(unaligned));
          assertEquals(3, unaligned.getDouble(1));
          assertEquals(-4, unaligned.getDouble(9));
        });
  }

  @Test
  void usesBuffersFromPositionToLimit() {
    runInGroup(
        2,
        group -> {
          FloatBuffer sliced = FloatBuffer.wrap(new float[] {9, 1, 2, 3, 4}, 1, 4).slice();
          for (FloatBuffer buffer : List.of(directFloats(1, 2, 3, 4), sliced)) {
            buffer.position(1).limit(3);
            group.allreduce(buffer);
            assertArrayEquals(new float[] {1, 4, 6, 4}, readContents(buffer));
            assertEquals(1, buffer.position());
          }
          float[] out = new float[2];
          group.allreduce(directFloats(1, 2).asReadOnlyBuffer(), out, Op.SUM);
          assertArrayEquals(new float[] {2, 4}, out);
          FloatBuffer directOut = directFloats(0, 0);
          group.allreduce(out, directOut, Op.SUM);
          assertArrayEquals(new float[] {2, 4}, out);
          assertArrayEquals(new float[] {4, 8}, readContents(directOut));
        });
  }

  @Test
  void usesArenaMemoryInPlaceUntilTheArenaIsClosed() {
    runInGroup(
        2,
        group -> {
          IntBuffer buffer;
          try (Arena arena = Arena.ofConfined()) {
            buffer =
                arena
                    .allocate(Integer.BYTES)
                    .asByteBuffer()
                    .order(ByteOrder.nativeOrder())
                    .asIntBuffer();
            group.allreduce(buffer.put(0, 3));
            assertEquals(6, buffer.get(0));
          }
          assertInvalid("Arena that is closed", () -> group.allreduce(buffer));
        });
  }

  @Test
  void reducesSizesThatGrowAndShrink() {
    runInGroup(
        2,
        group -> {
          for (int count : new int[] {0, 1, 1021, 1_000_003, 17, 1_300_000, 0}) {
            int[] data = IntStream.range(0, count).map(i -> i + group.rank()).toArray();
            IntBuffer buffer = directBytes(4 * count).asIntBuffer();
            buffer.duplicate().put(data);
            group.allreduce(data);
            group.allreduce(buffer);
            assertArrayEquals(IntStream.range(0, count).map(i -> 2 * i + 1).toArray(), data);
            assertEquals(IntBuffer.wrap(data), buffer);
          }
        });
  }

  @Test
  void rootedCollectivesWriteOnlyTheirOutputs() {
    runInGroup(
        3,
        group -> {
          int rank = group.rank();
          boolean isRoot = rank == 1;
          int[] data = {rank + 1};
          group.reduce(data, data, Op.SUM, 1);
          assertEquals(isRoot ? 6 : rank + 1, data[0]);
          group.broadcast(data, 1);
          assertEquals(6, data[0]);
          FloatBuffer shared = directFloats(rank);
          group.broadcast(isRoot ? shared.asReadOnlyBuffer() : shared, 1);
          assertEquals(1, shared.get(0));

          int[] all = isRoot ? new int[3] : null;
          group.gather(new int[] {10 + rank}, all, 1);
          assertArrayEquals(isRoot ? new int[] {10, 11, 12} : null, all);
          group.scatter(all, data, 1);
          assertEquals(10 + rank, data[0]);

          for (String text : new String[] {"", "of any length"}) {
            byte[] bytes = group.broadcastBytes(isRoot ? text.getBytes(UTF_8) : null, 1);
            assertEquals(text, new String(bytes, UTF_8));
          }
        });
  }

  @Test
  void movesBytesBetweenArraysAndByteBuffers() {
    runInGroup(
        2,
        group -> {
          byte[] array = {(byte) (group.rank() - 1)};
          ByteBuffer buffer = ByteBuffer.allocateDirect(2);
          group.allgather(array, buffer);
          assertEquals(ByteBuffer.wrap(new byte[] {-1, 0}), buffer);
          group.broadcast(group.rank() == 0 ? ByteBuffer.wrap(array) : array, 0);
          assertEquals(-1, array[0]);
        });
  }

  @Test
  void exchangesEqualBlocks() {
    runInGroup(
        2,
        group -> {
          int rank = group.rank();
          long[] all = new long[4];
          group.allgather(new long[] {rank, -rank}, all);
          assertArrayEquals(new long[] {0, 0, 1, -1}, all);
          long[] localBlock = new long[2];
          group.reduceScatter(all, localBlock, Op.SUM);
          assertArrayEquals(new long[] {2 * rank, -2 * rank}, localBlock);
          int[] swapped = {10 * rank, 10 * rank + 1};
          group.alltoall(swapped, swapped);
          assertArrayEquals(new int[] {rank, 10 + rank}, swapped);
        });
  }

  @Test
  void exchangesUnequalBlocks() {
    runInGroup(
        3,
        group -> {
          int rank = group.rank();
          int[] counts = {0, 1, 2};
          int[] localBlock = new int[rank];
          Arrays.fill(localBlock, rank);
          int[] all = new int[3];
          group.allgather(localBlock, all, counts);
          assertArrayEquals(new int[] {1, 2, 2}, all);
          group.reduceScatter(all, localBlock, Op.SUM, counts);
          group.gather(localBlock, all, 2, counts);
          assertArrayEquals(rank == 2 ? new int[] {3, 6, 6} : new int[] {1, 2, 2}, all);
          group.scatter(new int[] {7, 8, 9}, localBlock, 0, counts);
          assertArrayEquals(new int[][] {{}, {7}, {8, 9}}[rank], localBlock);
          int[] received = new int[3 * rank];
          group.alltoall(
              new int[] {rank, rank, rank}, received, counts, new int[] {rank, rank, rank});
          assertArrayEquals(new int[][] {{}, {0, 1, 2}, {0, 0, 1, 1, 2, 2}}[rank], received);
        });
  }

  @Test
  void sendsAndReceivesConcurrently() {
    runInGroup(
        2,
        group -> {
          int peer = 1 - group.rank();
          double[] sent = new double[500_000];
          Arrays.fill(sent, group.rank() + 1);
          Fixtures.Task sender = new Fixtures.Task(() -> group.send(sent, peer, 7));
          assertInvalid("", () -> group.receive(new double[1], peer, 7));
          double[] receiveBuffer = new double[sent.length + 1];
          receiveBuffer[sent.length] = -1;
          Receipt receipt = group.receive(receiveBuffer, Group.ANY_SOURCE, 7);
          sender.join();
          assertEquals(peer, receipt.source());
          assertEquals(8L * sent.length, receipt.sizeBytes());
          assertEquals((peer + 1.0) * sent.length - 1, Arrays.stream(receiveBuffer).sum());
          group.barrier();
        });
  }

  @Test
  void subgroupHasItsOwnRanks() {
    runInGroup(
        3,
        group -> {
          if (group.rank() != 1) {
            try (Group pair = group.subgroup(2, 0)) {
              int[] ranks = new int[2];
              pair.allgather(new int[] {group.rank()}, ranks);
              assertArrayEquals(new int[] {2, 0}, ranks);
              assertEquals(group.member(), pair.members()[pair.rank()]);
            }
          }
          group.barrier();
        });
  }

  @Test
  void mismatchFailsOnAllMembersAndPreservesInputs() {
    runInGroup(
        2,
        group -> {
          float[] data = new float[1 + group.rank()];
          data[0] = 5;
          assertInvalid("allreduce", () -> group.allreduce(data));
          assertInvalid("", () -> group.allgather(new float[3], new float[2], new int[] {1, 1}));
          assertInvalid("root", () -> group.broadcast(data, -1));
          assertEquals(5, data[0]);
          assertEquals(2, group.barrier().size());
        });
  }

  @Test
  void rejectsInvalidData() {
    try (Group group = new Group()) {
      assertInvalid("is null", () -> group.allreduce(null));
      assertInvalid("is a float[][]", () -> group.allreduce(new float[1][1]));
      assertInvalid(
          "nativeOrder", () -> group.allreduce(ByteBuffer.allocateDirect(8).asFloatBuffer()));
      assertInvalid("nativeOrder", () -> DataType.FLOAT32.of(ByteBuffer.allocateDirect(8)));
      assertInvalid("no element type", () -> group.allreduce(directBytes(8)));
      assertInvalid("read-only", () -> group.allreduce(directFloats(1).asReadOnlyBuffer()));
      assertInvalid("read-only", () -> group.sync(directFloats(1).asReadOnlyBuffer()));
      assertInvalid(
          "without an accessible array",
          () -> group.allreduce(DoubleBuffer.allocate(1).asReadOnlyBuffer()));
      assertInvalid("as float32", () -> DataType.FLOAT32.of(new double[1]));
      assertInvalid("as float32", () -> DataType.FLOAT32.of(new byte[5]));
      assertInvalid("out has type int32", () -> group.allreduce(new float[1], new int[1], Op.SUM));
      assertInvalid("xor", () -> group.allreduce(new float[1], Op.XOR));
    }
  }

  @Test
  void rejectsSizesThatWouldOverflowABuffer() {
    runInGroup(
        2,
        group -> {
          int[] one = new int[1];
          int[] three = new int[3];
          assertInvalid(
              "out has 1 elements, expected 3", () -> group.allreduce(three, one, Op.SUM));
          assertInvalid("out has 3 elements, expected 2", () -> group.allgather(one, three));
          assertInvalid(
              "in has 1 elements, expected 6", () -> group.reduceScatter(one, three, Op.SUM));
          assertInvalid("expected 2", () -> group.alltoall(three, three));
          assertInvalid("expected 4", () -> group.allgather(one, three, new int[] {2, 2}));
          assertInvalid("each of 2 members", () -> group.allgather(one, one, new int[] {1}));
          assertInvalid("[2, -1]", () -> group.allgather(one, one, new int[] {2, -1}));
          assertInvalid("twice", () -> group.subgroup(0, 1, 1, 1));
        });
  }
}
