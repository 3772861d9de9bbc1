package dev.shoal;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.File;
import java.util.Arrays;
import java.util.List;
import java.util.function.Consumer;
import org.junit.jupiter.api.Tag;
import org.junit.jupiter.api.Test;

/**
 * Runs a JVM under LeakSanitizer. It does not scan the Java heap, so at exit it reports all native
 * memory that only Java objects point to. The caller of malloc distinguishes Shoal's leaks from the
 * JVM's own.
 */
@Tag("leaks")
class LeakTest {
  /** The size of a deliberate leak, which proves that leaks from Java code are detected. */
  private static final int CONTROL_LEAK_BYTES = 123_457;

  /** Exercises successful, failing, racing and interrupted calls. */
  static final class Workload {
    public static void main(String[] arguments) {
      runAll();
      int descriptorCount = countDescriptors();
      runAll();
      assertEquals(descriptorCount, countDescriptors());
      NativeMemory.allocate(CONTROL_LEAK_BYTES);
    }

    private static int countDescriptors() {
      return new File("/proc/self/fd").list().length;
    }

    private static void runAll() {
      ServerTest servers = new ServerTest();
      servers.restartsOnTheSamePortWithNoVariables();
      servers.acceptsJson();
      servers.interruptWakesJoinAndLeavesTheServerRunning();
      servers.closeWakesJoinAndLaterCallsThrow();
      servers.rejectsInvalidDefinitionsAndOptions();
      servers.startCanBeRetriedAfterThePortIsFreed();
      ServerTest.runLifecycleRace(10);

      CollectiveTest collectives = new CollectiveTest();
      collectives.reducesSizesThatGrowAndShrink();
      collectives.rootedCollectivesWriteOnlyTheirOutputs();
      collectives.sendsAndReceivesConcurrently();
      collectives.subgroupHasItsOwnRanks();
      collectives.mismatchFailsOnAllMembersAndPreservesInputs();
      collectives.rejectsSizesThatWouldOverflowABuffer();

      GroupTest groups = new GroupTest();
      groups.survivorsContinueAndAJoiningMemberReceivesTheirState();
      groups.closeCancelsOtherThreadsCalls();
      groups.openFailsOnInterruptOrWrongSecret();
      groups.closingDriverWaitsForItsMembersUntilItIsAborted();
      groups.closingAGroupFailsTheCallsOfItsSubgroups();
      groups.rejectsInvalidOptions();

      withClient(ClientTest::updatesTakeEffectInOrder);
      withClient(ClientTest::serverAppliesOptimizerSteps);
      withClient(ClientTest::threadsShareAClient);
      withClient(ClientTest::closeLosesNoUpdateOfAnotherThread);
      withClient(ClientTest::rejectsWrongTypesSizesAndIds);
    }

    private static void withClient(Consumer<ClientTest> test) {
      ClientTest clients = new ClientTest();
      test.accept(clients);
      clients.closeClientAndServer();
    }
  }

  /** Leaks memory that libshoal allocated. */
  static final class UnclosedServers {
    public static void main(String[] arguments) {
      for (int i = 0; i < 3; i++) {
        Fixtures.newServer();
      }
    }
  }

  @Test
  void workloadLeaksNoMemoryOrDescriptors() throws Exception {
    List<String> leaks = findLeaks(Workload.class);
    assertEquals(1, leaks.size(), String.join("\n\n", leaks));
    assertTrue(
        leaks.getFirst().contains("leak of " + CONTROL_LEAK_BYTES + " byte"), leaks.getFirst());
  }

  @Test
  void leakInLibshoalIsDetected() throws Exception {
    assertTrue(
        findLeaks(UnclosedServers.class).stream().anyMatch(leak -> leak.contains("/libshoal.so")));
  }

  /** Runs {@code mainClass} and returns LeakSanitizer's reports of Shoal's allocations. */
  private static List<String> findLeaks(Class<?> mainClass) throws Exception {
    ProcessBuilder program =
        new ProcessBuilder(Subprocesses.createJavaCommand(mainClass.getName()));
    program.environment().put("LD_PRELOAD", "liblsan.so.0");
    program
        .environment()
        .put(
            "LSAN_OPTIONS",
            "exitcode=0:handle_segv=0:symbolize=0:fast_unwind_on_malloc=0:malloc_context_size=4");
    String report = Subprocesses.run(program);
    return Arrays.stream(report.split("\n\n"))
        .filter(leak -> leak.contains(" leak of ") && isShoalLeak(leak))
        .toList();
  }

  /**
   * Returns whether the first frame outside the allocator and libc is in a library from the jar, or
   * in a downcall stub, which is generated code outside any module.
   */
  private static boolean isShoalLeak(String leak) {
    return Arrays.stream(leak.split("\n"))
        .filter(
            line -> line.contains("#") && !line.contains("/liblsan.") && !line.contains("/libc."))
        .limit(1)
        .anyMatch(frame -> frame.matches(".*(/shoal-\\d+/lib|<unknown module>).*"));
  }
}
