package dev.shoal;

import static dev.shoal.Fixtures.assertInvalid;
import static dev.shoal.Fixtures.newServer;
import static dev.shoal.Fixtures.runInParallel;
import static dev.shoal.Fixtures.waitUntil;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;

import dev.shoal.Fixtures.Task;
import java.lang.foreign.MemorySegment;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicReference;
import org.junit.jupiter.api.Test;

class HandleTest {
  private final AtomicInteger cancelCount = new AtomicInteger();
  private final AtomicInteger freeCount = new AtomicInteger();

  private Handle newHandle() {
    return new Handle(
        "object",
        MemorySegment.NULL,
        _ -> cancelCount.incrementAndGet(),
        _ -> freeCount.incrementAndGet());
  }

  @Test
  void freesOnceAfterTheLastCall() {
    Handle handle = newHandle();
    Handle.Lease lease = handle.acquire();
    Task closers = new Task(() -> runInParallel(2, _ -> handle.close()));
    waitUntil(() -> cancelCount.get() > 2);
    assertEquals(0, freeCount.get());
    lease.close();
    closers.join();
    assertEquals(1, freeCount.get());
  }

  @Test
  void freesAnUnclosedHandleAfterCollection() {
    newHandle();
    waitUntil(() -> {
      System.gc();
      newServer().close();
      return freeCount.get() == 1;
    });
  }

  @Test
  void destructorFailureAfterCollectionBypassesTheDefaultHandler() throws InterruptedException {
    AtomicReference<Thread> closer = new AtomicReference<>();
    AtomicReference<Throwable> uncaught = new AtomicReference<>();
    Thread.UncaughtExceptionHandler previousHandler = Thread.getDefaultUncaughtExceptionHandler();
    Thread.setDefaultUncaughtExceptionHandler((_, failure) -> uncaught.set(failure));
    try {
      new Handle(
          "object",
          MemorySegment.NULL,
          _ -> {},
          _ -> {
            closer.set(Thread.currentThread());
            throw ShoalException.invalidArgument("injected failure");
          });
      waitUntil(() -> {
        System.gc();
        newServer().close();
        return closer.get() != null;
      });
      closer.get().join();
    } finally {
      Thread.setDefaultUncaughtExceptionHandler(previousHandler);
    }
    assertNull(uncaught.get());
  }

  @Test
  void isClosedEvenIfFreeingFails() {
    Handle handle =
        new Handle(
            "object",
            MemorySegment.NULL,
            _ -> {},
            _ -> {
              throw ShoalException.invalidArgument("updates were lost");
            });
    assertInvalid("updates were lost", handle::close);
    handle.close();
    assertThrows(IllegalStateException.class, handle::acquire);
  }
}
