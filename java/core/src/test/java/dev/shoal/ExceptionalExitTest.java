package dev.shoal;

import static dev.shoal.Fixtures.assertFails;
import static dev.shoal.Fixtures.closeAll;
import static dev.shoal.Fixtures.createMemberOptions;
import static dev.shoal.Fixtures.openMembers;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.function.Consumer;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** A block that is left by an exception does not count as finished, and any other does. */
class ExceptionalExitTest {
  private record Trainer(Group group) implements AutoCloseable {
    @Override
    public void close() {
      group.close();
    }
  }

  private static void failStep(Group group) {
    group.barrier();
    throw new ArithmeticException("the step failed");
  }

  /** Runs {@code member}, which must throw, and returns whether the driver reports success. */
  private static boolean runThrowingMember(Consumer<Group.Options> member) {
    try (Driver driver = new Driver(1)) {
      assertThrows(ArithmeticException.class, () -> member.accept(createMemberOptions(driver, 0)));
      driver.join();
      return true;
    } catch (ShoalException _) {
      return false;
    }
  }

  @Test
  void exceptionInATryWithResourcesBlockFailsTheJob() {
    assertFalse(
        runThrowingMember(options -> {
          try (Group group = new Group(options)) {
            failStep(group);
          }
        }));
  }

  @Test
  void exceptionBeforeAFinallyBlockThatClosesAWrapperFailsTheJob() {
    assertFalse(
        runThrowingMember(options -> {
          Trainer trainer = new Trainer(new Group(options));
          try {
            failStep(trainer.group());
          } finally {
            trainer.close();
          }
        }));
  }

  @Test
  void exceptionThatIsCaughtInsideTheBlockOrThrownAfterItDoesNotFailTheJob() {
    assertTrue(
        runThrowingMember(options -> {
          try (Group group = new Group(options)) {
            try (Group subgroup = group.subgroup(0)) {
              failStep(subgroup);
            } catch (ArithmeticException _) {
              group.barrier();
            }
          }
          throw new ArithmeticException("after the block");
        }));
  }

  @Test
  void finallyBlockAfterAHandledExceptionFinishes() {
    assertTrue(
        runThrowingMember(options -> {
          Group group = new Group(options);
          try {
            failStep(group);
          } catch (ArithmeticException _) {
            group.barrier();
          } finally {
            group.close();
          }
          throw new ArithmeticException("after the block");
        }));
  }

  @Test
  void catchBlockThatClosesAndContinuesAnEndlessLoopFinishes() {
    assertTrue(
        runThrowingMember(options -> {
          Group group = new Group(options);
          for (int step = 0; ; step++) {
            if (step == 1) {
              throw new ArithmeticException("after the close");
            }
            try {
              failStep(group);
            } catch (ArithmeticException _) {
              group.close();
            }
          }
        }));
  }

  @Test
  void blockWhoseLoopEndsByAHandledExceptionFinishes() {
    assertTrue(
        runThrowingMember(options -> {
          try (Group group = new Group(options)) {
            try {
              while (true) {
                failStep(group);
              }
            } catch (ArithmeticException _) {
              group.barrier();
            }
          }
          throw new ArithmeticException("after the block");
        }));
  }

  @Test
  void catchBlockThatClosesAndWrapsTheExceptionFailsTheJob() {
    assertFalse(
        runThrowingMember(options -> {
          Group group = new Group(options);
          try {
            failStep(group);
          } catch (ArithmeticException e) {
            group.close();
            throw new ArithmeticException("wrapped: " + e);
          }
        }));
  }

  @Test
  void blockThatCompletesInsideAnExceptionHandlerFinishes() {
    assertTrue(
        runThrowingMember(options -> {
          try {
            throw new ArithmeticException("before the block");
          } catch (ArithmeticException e) {
            try (Group group = new Group(options)) {
              group.barrier();
            }
            throw e;
          }
        }));
  }

  @Test
  void exceptionInADriversBlockAbortsItsMembers() {
    Driver driver = new Driver(2);
    Group[] groups = openMembers(driver, 2);
    assertThrows(
        ArithmeticException.class,
        () -> {
          try (driver) {
            throw new ArithmeticException("at " + driver.address());
          }
        });
    assertFails(Code.CANCELLED, "", groups[0]::barrier);
    closeAll(groups);
  }

  @Test
  void memberOfAJobIsReplacedAfterAnException(@TempDir Path directory) throws Exception {
    Path source = directory.resolve("Member.java");
    Files.writeString(
        source,
        """
        void main() {
          try (var group = new dev.shoal.Group()) {
            group.sync();
            if (group.member() == 0) {
              throw new ArithmeticException("the step failed");
            }
            int[] members = group.members();
            while (group.member() == 1 && (members.length < 2 || members[0] == 0)) {
              group.barrier();
              members = group.sync().members();
            }
            IO.println("member " + group.member() + " finished");
          }
        }
        """);
    List<String> command = new ArrayList<>(List.of(System.getProperty("shoal.command"), "run"));
    command.addAll(List.of("-n", "1:2", "--dir", directory + "/job", "--"));
    command.addAll(Subprocesses.createJavaCommand(source.toString()));
    String output = Subprocesses.run(new ProcessBuilder(command));
    assertTrue(output.contains("member 2 finished"), output);
    assertTrue(Files.readString(directory.resolve("job/events.jsonl")).contains("aborted"), output);
  }
}
