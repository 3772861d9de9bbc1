package dev.shoal;

import java.lang.foreign.MemorySegment;
import java.lang.ref.PhantomReference;
import java.lang.ref.ReferenceQueue;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Consumer;

/**
 * Owns a native object and frees it exactly once, when no thread holds a {@link Lease} on it. It is
 * thread-safe.
 */
final class Handle {
  /** Keeps the native object alive for one call, and provides that call's argument memory. */
  record Lease(Handle handle, ArgumentArena arena) implements AutoCloseable {
    MemorySegment pointer() {
      return handle.resources.pointer;
    }

    @Override
    public void close() {
      handle.release(arena);
    }
  }

  /** The native resources. They do not refer to the handle, so they outlive a collected one. */
  private static final class Resources extends PhantomReference<Handle> {
    final MemorySegment pointer;
    final Consumer<MemorySegment> destructor;
    final Deque<ArgumentArena> idleArenas = new ArrayDeque<>();

    Resources(Handle handle, MemorySegment pointer, Consumer<MemorySegment> destructor) {
      super(handle, COLLECTED_HANDLES);
      this.pointer = pointer;
      this.destructor = destructor;
    }

    synchronized void free() {
      if (LIVE_RESOURCES.remove(this)) {
        idleArenas.forEach(ArgumentArena::close);
        destructor.accept(pointer);
      }
    }
  }

  private static final long CANCEL_INTERVAL_MS = 10;

  private static final ReferenceQueue<Handle> COLLECTED_HANDLES = new ReferenceQueue<>();
  private static final Set<Resources> LIVE_RESOURCES = ConcurrentHashMap.newKeySet();

  private final String typeName;
  private final Consumer<MemorySegment> cancelCalls;
  private final Resources resources;
  private int leaseCount;
  private volatile boolean isClosed;

  /**
   * Takes ownership of the object at {@code pointer}.
   *
   * @param typeName names the object in error messages
   * @param cancelCalls makes the calls in progress return, so that {@link #close} can proceed
   * @param destructor frees the object
   */
  Handle(
      String typeName,
      MemorySegment pointer,
      Consumer<MemorySegment> cancelCalls,
      Consumer<MemorySegment> destructor) {
    this.typeName = typeName;
    this.cancelCalls = cancelCalls;
    resources = new Resources(this, pointer, destructor);
    LIVE_RESOURCES.add(resources);
    freeCollectedHandles();
  }

  /**
   * Frees the objects of handles that were garbage-collected without being closed. Doing so on each
   * construction bounds the leak without a permanent thread.
   */
  private static void freeCollectedHandles() {
    while (COLLECTED_HANDLES.poll() instanceof Resources collected) {
      // A destructor may block on a peer, so each gets a thread. Its exception must not reach the
      // application's default handler, which may exit the JVM, as Spark's does.
      Thread.ofPlatform()
          .name("shoal-close")
          .daemon()
          .uncaughtExceptionHandler((_, failure) ->
              System.err.println("shoal: error while freeing an unclosed object: " + failure))
          .start(collected::free);
    }
  }

  /** Throws IllegalStateException if {@link #close} has been called. */
  void checkOpen() {
    if (isClosed) {
      throw new IllegalStateException("the " + typeName + " is closed");
    }
  }

  /** Returns a lease, or null if the handle is closed. */
  synchronized Lease tryAcquire() {
    return isClosed ? null : acquire();
  }

  /** Returns a lease, or throws IllegalStateException if the handle is closed. */
  synchronized Lease acquire() {
    checkOpen();
    ArgumentArena idleArena = resources.idleArenas.poll();
    Lease lease = new Lease(this, idleArena != null ? idleArena : new ArgumentArena());
    leaseCount++;
    return lease;
  }

  private synchronized void release(ArgumentArena arena) {
    if (--leaseCount == 0 && isClosed) {
      notifyAll();
    }
    arena.reset();
    resources.idleArenas.push(arena);
  }

  /** Returns once the object has been freed, by this thread or another. */
  void close() {
    closeAndAwaitLeases();
    resources.free();
  }

  /** An interrupt does not end the wait, and the thread's interrupt status is preserved. */
  private synchronized void closeAndAwaitLeases() {
    isClosed = true;
    boolean wasInterrupted = false;
    while (leaseCount > 0) {
      // Repeated, because a thread that holds a lease may not have started its native call yet.
      cancelCalls.accept(resources.pointer);
      try {
        wait(CANCEL_INTERVAL_MS);
      } catch (InterruptedException _) {
        wasInterrupted = true;
      }
    }
    if (wasInterrupted) {
      Thread.currentThread().interrupt();
    }
  }
}
