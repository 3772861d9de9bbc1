package dev.shoal;

import static dev.shoal.Fixtures.assertFails;
import static dev.shoal.Fixtures.assertInvalid;
import static dev.shoal.Fixtures.closeAll;
import static dev.shoal.Fixtures.createMemberOptions;
import static dev.shoal.Fixtures.directFloats;
import static dev.shoal.Fixtures.openMembers;
import static dev.shoal.Fixtures.readContents;
import static dev.shoal.Fixtures.runInGroup;
import static dev.shoal.Fixtures.runInParallel;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;

import dev.shoal.Fixtures.Task;
import java.lang.ref.WeakReference;
import java.nio.FloatBuffer;
import java.time.Duration;
import org.junit.jupiter.api.Test;

/** Membership changes, interrupts and closing of groups and drivers. */
class GroupTest {
  @Test
  void groupOutsideAJobHasOneMember() {
    Group group = new Group();
    assertEquals(1, group.size());
    assertFalse(group.isElastic());
    group.close();
    group.close();
    assertThrows(IllegalStateException.class, group::rank);
    assertThrows(IllegalStateException.class, group::barrier);
    assertThrows(IllegalStateException.class, () -> group.allreduce(new int[1]));
  }

  @Test
  void onlyTheFirstSyncOfAFixedJobChangesTheState() {
    runInGroup(
        2,
        group -> {
          int[] state = {5 + group.rank()};
          group.sync(state);
          assertEquals(5, state[0]);
          state[0] = group.rank();
          group.barrier();
          assertEquals(2, group.sync(state).size());
          assertEquals(group.rank(), state[0]);
        });
  }

  @Test
  void survivorsContinueAndAJoiningMemberReceivesTheirState() {
    try (Driver driver = new Driver(3, new Driver.Options().minSize(2))) {
      Group[] groups = openMembers(driver, 3);
      long[][] steps = {{40}, {41}, {42}};
      FloatBuffer[] weights = {directFloats(1, 2), directFloats(0, 0), directFloats(0, 0)};
      runInParallel(3, rank -> groups[rank].sync(steps[rank], weights[rank]));
      assertEquals(40, steps[2][0]);

      int lost = groups[0].member();
      groups[0].abort();
      groups[0].close();
      runInParallel(
          2,
          rank -> {
            Group group = groups[rank + 1];
            float[] data = {2 * rank};
            Outcome outcome = group.allreduce(data, Op.AVG);
            assertEquals(1, data[0]);
            assertArrayEquals(new int[] {lost}, outcome.lost());
            assertEquals(rank, group.rank());
            assertEquals(outcome.epoch(), group.epoch());
            assertArrayEquals(new int[0], group.barrier().lost());
            steps[rank + 1][0] = 99; // A joining member must receive the current state.
          });

      Task joiningMember =
          new Task(() -> {
            groups[0] = new Group(createMemberOptions(driver, 0).task("worker", lost, 1));
            steps[0][0] = 0;
            weights[0] = directFloats(0, 0);
            assertEquals(2, groups[0].sync(steps[0], weights[0]).rank());
          });
      runInParallel(
          2,
          rank -> {
            Outcome outcome;
            do {
              groups[rank + 1].barrier();
              outcome = groups[rank + 1].sync(steps[rank + 1], weights[rank + 1]);
            } while (outcome.size() == 2);
            assertArrayEquals(new int[] {3}, outcome.joined());
          });
      joiningMember.join();
      assertArrayEquals(new long[][] {{99}, {99}, {99}}, steps);
      assertArrayEquals(new float[] {1, 2}, readContents(weights[0]));
      closeAll(groups);
    }
  }

  @Test
  void abortedCallReportsTheLostMembers() {
    try (Driver driver = new Driver(2, new Driver.Options().minSize(1))) {
      Group[] groups = openMembers(driver, 2);
      int lost = groups[0].member();
      groups[0].abort();
      int[] data = {5};
      ShoalException failure =
          assertFails(Code.ABORTED, "lost", () -> groups[1].broadcast(data, 0));
      assertArrayEquals(new int[] {lost}, failure.outcome().get().lost());
      assertEquals(5, data[0]);
      assertEquals(0, groups[1].rank());
      groups[1].allgather(data, new int[1]);
      closeAll(groups);
    }
  }

  @Test
  void garbageCollectionRunsWhileACallWithAnArrayBlocks() {
    try (Driver driver = new Driver(2)) {
      Group[] groups = openMembers(driver, 2);
      float[] data = {1};
      Task reducer =
          new Task(() -> groups[0].allreduce(data)).awaitBlockedIn(NativeGroup.class, "runCall");
      WeakReference<Object> garbage = new WeakReference<>(new Object());
      System.gc();
      assertNull(garbage.get());
      groups[1].allreduce(new float[] {2});
      reducer.join();
      assertEquals(3, data[0]);
      closeAll(groups);
    }
  }

  @Test
  void interruptAbortsTheGroup() {
    try (Driver driver = new Driver(2)) {
      Group[] groups = openMembers(driver, 2);
      Task waiter = new Task(groups[0]::barrier).awaitBlockedIn(NativeGroup.class, "runCall");
      waiter.thread.interrupt();
      assertFails(Code.CANCELLED, "interrupted", waiter::join);
      assertFails(Code.CANCELLED, "", groups[0]::barrier);
      closeAll(groups);
    }
  }

  @Test
  void interruptCancelsACallOnAVirtualThread() {
    try (Driver driver = new Driver(2)) {
      Group[] groups = openMembers(driver, 2);
      Task waiter =
          new Task(Thread.ofVirtual(), groups[0]::barrier)
              .awaitBlockedIn(NativeGroup.class, "runCall");
      waiter.thread.interrupt();
      assertFails(Code.CANCELLED, "interrupted", waiter::join);
      closeAll(groups);
    }
  }

  @Test
  void closeCancelsOtherThreadsCalls() {
    try (Driver driver = new Driver(2)) {
      Group[] groups = openMembers(driver, 2);
      Task reducer =
          new Task(() -> groups[0].allreduce(new int[9]))
              .awaitBlockedIn(NativeGroup.class, "runCall");
      Task receiver =
          new Task(() -> groups[0].receive(new int[9], 1, 0))
              .awaitBlockedIn(NativeGroup.class, "receive");
      closeAll(groups[0], groups[0]);
      assertFails(Code.CANCELLED, "aborted", reducer::join);
      assertFails(Code.CANCELLED, "aborted", receiver::join);
      groups[1].close();
      assertThrows(ShoalException.class, driver::join);
    }
  }

  @Test
  void stragglerCausesDeadlineExceeded() {
    try (Driver driver = new Driver(2)) {
      Group[] groups = openMembers(driver, 2);
      assertInvalid("positive", () -> groups[0].setTimeout(Duration.ZERO));
      groups[0].setTimeout(Duration.ofNanos(1));
      assertFails(Code.DEADLINE_EXCEEDED, "", groups[0]::barrier);
      closeAll(groups);
    }
  }

  @Test
  void openFailsOnInterruptOrWrongSecret() {
    try (Driver driver = new Driver(2, new Driver.Options().secret("right"))) {
      assertEquals("right", driver.secret());
      Group.Options wrongSecret = new Group.Options().driver(driver.address(), "wrong").task(1);
      assertFails(Code.UNAUTHENTICATED, "secret", () -> new Group(wrongSecret));
      Task waiter =
          new Task(() -> new Group(createMemberOptions(driver, 0)))
              .awaitBlockedIn(NativeGroup.class, "open");
      waiter.thread.interrupt();
      assertFails(Code.CANCELLED, "interrupted", waiter::join);
    }
  }

  @Test
  void closingDriverWaitsForItsMembersUntilItIsAborted() {
    Driver driver = new Driver(2);
    Group[] groups = openMembers(driver, 2);
    Task closer = new Task(driver::close).awaitBlockedIn(NativeDriver.class, "awaitCompletion");
    runInParallel(2, rank -> groups[rank].barrier());
    Task waiter = new Task(groups[0]::barrier).awaitBlockedIn(NativeGroup.class, "runCall");
    driver.abort();
    assertFails(Code.CANCELLED, "", waiter::join);
    closeAll(groups);
    closer.join();
    driver.close();
    assertThrows(IllegalStateException.class, driver::address);
  }

  @Test
  void driverJoinWaitsForMembersThatHaveNotConnected() {
    try (Driver driver = new Driver(2)) {
      Task joiner = new Task(driver::join).awaitBlockedIn(NativeDriver.class, "awaitCompletion");
      closeAll(openMembers(driver, 2));
      joiner.join();
    }
  }

  @Test
  void withoutMembersDriverJoinTimesOutAndCloseReturns() {
    try (Driver driver = new Driver(2, new Driver.Options().startTimeout(Duration.ofMillis(1)))) {
      assertFails(Code.DEADLINE_EXCEEDED, "no member joined", driver::join);
    }
    Driver driver = new Driver(2);
    Task joiner = new Task(driver::join).awaitBlockedIn(NativeDriver.class, "awaitCompletion");
    driver.close();
    joiner.join();
  }

  @Test
  void subgroupKeepsItsParentReachable() {
    Group parent = new Group();
    WeakReference<Group> reference = new WeakReference<>(parent);
    try (Group subgroup = parent.subgroup(0)) {
      parent = null;
      System.gc();
      assertEquals(subgroup.member(), reference.get().member());
      reference.get().close();
    }
  }

  @Test
  void closingAGroupFailsTheCallsOfItsSubgroups() {
    try (Driver driver = new Driver(2)) {
      Group[] groups = openMembers(driver, 2);
      try (Group subgroup = groups[0].subgroup(0, 1)) {
        Task reducer =
            new Task(() -> subgroup.allreduce(new int[9]))
                .awaitBlockedIn(NativeGroup.class, "runCall");
        Task receiver =
            new Task(() -> subgroup.receive(new int[9], 1, 0))
                .awaitBlockedIn(NativeGroup.class, "receive");
        groups[0].close();
        assertThrows(ShoalException.class, reducer::join);
        assertThrows(ShoalException.class, receiver::join);
      }
      groups[1].close();
    }
  }

  @Test
  void rejectsInvalidOptions() {
    assertInvalid("size is -1", () -> new Driver(-1));
    assertInvalid("", () -> new Driver(2, new Driver.Options().minSize(3)));
    assertInvalid("no port", () -> new Driver(2, new Driver.Options().listen("no port")));
    assertInvalid("negative", () -> new Group.Options().task(-1));
  }
}
