package dev.shoal;

import java.lang.foreign.MemoryLayout;
import java.lang.foreign.MemorySegment;
import java.lang.ref.Reference;
import java.util.ArrayList;
import java.util.List;

/**
 * Reusable native memory for the arguments of one call at a time. Segments from it are valid until
 * {@link #reset} or {@link #close}. It is not thread-safe.
 *
 * <p>Calls into libshoal block, and pinning a Java array for that long would stall garbage
 * collection, so arrays are copied. The n-th array of a call uses the n-th buffer. A {@link Handle}
 * reuses its arenas, because faulting in new pages costs several times as much as the copy.
 */
final class ArgumentArena implements AutoCloseable {
  /** Enough for the fixed-size structs of any one call. */
  private static final long STRUCT_CAPACITY_BYTES = 256;

  private static final long MIN_BUFFER_BYTES = 64;

  /** The structs of a call, followed by a {@code shoal_error}. */
  private final MemorySegment structs =
      NativeMemory.allocate(STRUCT_CAPACITY_BYTES + Structs.ERROR.byteSize());

  private final MemorySegment error = structs.asSlice(STRUCT_CAPACITY_BYTES);
  private long usedStructBytes;

  private final List<MemorySegment> buffers = new ArrayList<>();
  private int usedBufferCount;

  /** Keeps the caller's direct buffers reachable while native code has their addresses. */
  private final List<MemorySegment> borrowedSegments = new ArrayList<>();

  /** Returns an uninitialized {@code shoal_error}. */
  MemorySegment error() {
    return error;
  }

  /** Returns zeroed memory for {@code layout}, whose size must be a multiple of 8 bytes. */
  MemorySegment allocateStruct(MemoryLayout layout) {
    long sizeBytes = layout.byteSize();
    assert sizeBytes % Long.BYTES == 0 && usedStructBytes + sizeBytes <= STRUCT_CAPACITY_BYTES;
    MemorySegment struct = structs.asSlice(usedStructBytes, sizeBytes);
    usedStructBytes += sizeBytes;
    return struct.fill((byte) 0);
  }

  /** Returns at least {@code sizeBytes} of uninitialized memory, and never NULL. */
  MemorySegment allocateBuffer(long sizeBytes) {
    if (usedBufferCount == buffers.size()) {
      buffers.add(MemorySegment.NULL);
    }
    int index = usedBufferCount++;
    long requiredBytes = Math.max(sizeBytes, MIN_BUFFER_BYTES);
    if (buffers.get(index).byteSize() < requiredBytes) {
      NativeMemory.free(buffers.set(index, MemorySegment.NULL));
      // 25% extra, so that slowly growing sizes do not reallocate on every call.
      buffers.set(index, NativeMemory.allocate(requiredBytes + requiredBytes / 4));
    }
    return buffers.get(index);
  }

  /** Returns native memory that holds {@code elements}: a direct buffer's own, or else a copy. */
  MemorySegment prepareInput(Elements elements) {
    MemorySegment memory = prepareOutput(elements);
    elements.copyToNative(memory);
    return memory;
  }

  /** Returns a native copy of {@code values}, or NULL if it is null. */
  MemorySegment prepareInput(long[] values) {
    return values == null ? MemorySegment.NULL : prepareInput(Elements.readable(values, "values"));
  }

  /** Returns native memory for a result. Pass it to {@link Elements#copyFromNative} afterwards. */
  MemorySegment prepareOutput(Elements elements) {
    // An empty direct buffer may have the address NULL, to which libshoal gives other meanings.
    if (!elements.isDirect() || elements.sizeBytes == 0) {
      return allocateBuffer(elements.sizeBytes);
    }
    MemorySegment segment = elements.directSegment();
    borrowedSegments.add(segment);
    return segment;
  }

  /** Invalidates all segments, and keeps their memory for the next call. */
  void reset() {
    usedStructBytes = 0;
    usedBufferCount = 0;
    borrowedSegments.clear();
  }

  /** Frees the memory. Must be called exactly once. */
  @Override
  public void close() {
    Reference.reachabilityFence(borrowedSegments);
    buffers.forEach(NativeMemory::free);
    NativeMemory.free(structs);
  }
}
