package dev.shoal;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import dev.shoal.proto.ClusterDef;
import dev.shoal.proto.JobDef;
import dev.shoal.proto.ServerDef;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.FloatBuffer;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.atomic.AtomicReference;
import java.util.concurrent.locks.LockSupport;
import java.util.function.BooleanSupplier;
import java.util.function.Consumer;
import java.util.function.IntConsumer;
import org.junit.jupiter.api.function.Executable;

/** Servers, groups and threads for the tests. */
final class Fixtures {
  /** Runs a Runnable on a new daemon thread. */
  static final class Task {
    final Thread thread;
    private final CompletableFuture<Void> completion = new CompletableFuture<>();

    Task(Runnable action) {
      this(Thread.ofPlatform().daemon(), action);
    }

    Task(Thread.Builder builder, Runnable action) {
      thread =
          builder.start(() -> {
            try {
              action.run();
              completion.complete(null);
            } catch (RuntimeException | Error e) {
              completion.completeExceptionally(e);
            }
          });
    }

    /** Waits until the thread is in {@code method} with the same stack in two samples in a row. */
    Task awaitBlockedIn(Class<?> binding, String method) {
      AtomicReference<StackTraceElement[]> previousStack = new AtomicReference<>();
      waitUntil(() -> {
        assertFalse(completion.isDone(), () -> "the task ended without blocking: " + completion);
        StackTraceElement[] stack = thread.getStackTrace();
        return Arrays.equals(stack, previousStack.getAndSet(stack))
            && Arrays.stream(stack)
                .anyMatch(frame ->
                    frame.getClassName().equals(binding.getName())
                        && frame.getMethodName().equals(method));
      });
      return this;
    }

    /** Waits for the task to complete, and rethrows its exception. */
    void join() {
      waitUntil(completion::isDone);
      try {
        completion.join();
      } catch (CompletionException e) {
        throw e.getCause() instanceof RuntimeException cause ? cause : e;
      }
    }
  }

  private Fixtures() {}

  /** Polls {@code condition}. JUnit's timeout ends the wait by interrupting the thread. */
  static void waitUntil(BooleanSupplier condition) {
    while (!condition.getAsBoolean()) {
      assertFalse(Thread.currentThread().isInterrupted(), "interrupted while waiting");
      LockSupport.parkNanos(200_000);
    }
  }

  static void runInParallel(int count, IntConsumer action) {
    List<Task> tasks = new ArrayList<>();
    for (int i = 0; i < count; i++) {
      int index = i;
      tasks.add(new Task(() -> action.accept(index)));
    }
    tasks.forEach(Task::join);
  }

  static ShoalException assertFails(Code code, String expectedText, Executable call) {
    ShoalException failure = assertThrows(ShoalException.class, call);
    assertEquals(code, failure.code(), failure.getMessage());
    assertTrue(failure.getMessage().contains(expectedText), failure.getMessage());
    return failure;
  }

  static void assertInvalid(String expectedText, Executable call) {
    assertFails(Code.INVALID_ARGUMENT, expectedText, call);
  }

  static byte[] createServerDef(String job, String address) {
    return ServerDef.newBuilder()
        .setCluster(
            ClusterDef.newBuilder().addJob(JobDef.newBuilder().setName(job).putTasks(0, address)))
        .setJobName(job)
        .setProtocol("grpc")
        .build()
        .toByteArray();
  }

  static Server newServer() {
    return new Server(createServerDef("ps", "localhost:0"));
  }

  static Server startServer() {
    Server server = newServer();
    server.start();
    return server;
  }

  static String getAddress(Server server) {
    return server.target().substring("grpc://".length());
  }

  static Group.Options createMemberOptions(Driver driver, int index) {
    return new Group.Options().driver(driver.address(), driver.secret()).task(index);
  }

  /** Runs {@code action} on each member of a fixed group, as threads. */
  static void runInGroup(int size, Consumer<Group> action) {
    try (Driver driver = new Driver(size)) {
      runInParallel(
          size,
          index -> {
            try (Group group = new Group(createMemberOptions(driver, index))) {
              action.accept(group);
            }
          });
      driver.join();
    }
  }

  /** Opens all members of a group and returns them indexed by rank. */
  static Group[] openMembers(Driver driver, int size) {
    Group[] groups = new Group[size];
    runInParallel(
        size,
        index -> {
          Group group = new Group(createMemberOptions(driver, index));
          groups[group.rank()] = group;
        });
    return groups;
  }

  static void closeAll(Group... groups) {
    runInParallel(groups.length, index -> groups[index].close());
  }

  static ByteBuffer directBytes(int size) {
    return ByteBuffer.allocateDirect(size).order(ByteOrder.nativeOrder());
  }

  static FloatBuffer directFloats(float... values) {
    FloatBuffer buffer = directBytes(Float.BYTES * values.length).asFloatBuffer();
    buffer.duplicate().put(values);
    return buffer;
  }

  /** Returns the buffer's entire contents, ignoring its position and limit. */
  static float[] readContents(FloatBuffer buffer) {
    FloatBuffer fullView = buffer.duplicate();
    fullView.clear();
    float[] values = new float[fullView.capacity()];
    fullView.get(values);
    return values;
  }
}
