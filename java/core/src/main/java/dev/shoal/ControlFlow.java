package dev.shoal;

import java.lang.classfile.CodeElement;
import java.lang.classfile.CodeModel;
import java.lang.classfile.Instruction;
import java.lang.classfile.Label;
import java.lang.classfile.Opcode;
import java.lang.classfile.instruction.BranchInstruction;
import java.lang.classfile.instruction.InvokeInstruction;
import java.lang.classfile.instruction.LabelTarget;
import java.lang.classfile.instruction.LoadInstruction;
import java.lang.classfile.instruction.LookupSwitchInstruction;
import java.lang.classfile.instruction.ReturnInstruction;
import java.lang.classfile.instruction.StoreInstruction;
import java.lang.classfile.instruction.SwitchCase;
import java.lang.classfile.instruction.TableSwitchInstruction;
import java.lang.classfile.instruction.ThrowInstruction;
import java.util.ArrayDeque;
import java.util.Collection;
import java.util.Collections;
import java.util.Deque;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.function.Predicate;
import java.util.stream.Stream;

/** The control-flow graph of a method, without exception edges. Nodes are bytecode indices. */
final class ControlFlow {
  private final Map<Integer, Instruction> instructions = new HashMap<>();
  private final Map<Label, Integer> labelIndices = new HashMap<>();
  private final List<Integer> handlerIndices;

  ControlFlow(CodeModel code) {
    int index = 0;
    for (CodeElement element : code) {
      if (element instanceof LabelTarget target) {
        labelIndices.put(target.label(), index);
      } else if (element instanceof Instruction instruction) {
        instructions.put(index, instruction);
        index += instruction.sizeInBytes();
      }
    }
    handlerIndices =
        code.exceptionHandlers().stream().map(entry -> labelIndices.get(entry.handler())).toList();
  }

  /**
   * Returns whether the instruction at {@code index} is a call in an exception handler that then
   * rethrows or wraps its exception. A handler that also reaches one of {@code excludedIndices}
   * does not count.
   */
  boolean isCallInThrowingHandler(int index, Collection<Integer> excludedIndices) {
    if (!(instructions.get(index) instanceof InvokeInstruction)) {
      return false;
    }
    Set<Integer> following = findReachable(index);
    return Collections.disjoint(following, findReachable(0))
        && canOnlyThrow(following)
        && handlerIndices.stream()
            .anyMatch(handler ->
                isExceptionUsedAfter(handler, index)
                    && Collections.disjoint(findReachable(handler), excludedIndices));
  }

  /**
   * Returns whether the handler at {@code handlerIndex} reaches {@code index}, and loads its
   * exception after that. Code that merely follows a {@code catch} block does not.
   */
  private boolean isExceptionUsedAfter(int handlerIndex, int index) {
    if (!(instructions.get(handlerIndex) instanceof StoreInstruction store)) {
      return false;
    }
    Predicate<Instruction> reusesSlot =
        instruction ->
            instruction instanceof StoreInstruction other && other.slot() == store.slot();
    return findReachable(handlerIndex + store.sizeInBytes(), reusesSlot).contains(index)
        && findReachable(index, reusesSlot).stream()
            .map(instructions::get)
            .anyMatch(next -> next instanceof LoadInstruction load && load.slot() == store.slot());
  }

  private boolean canOnlyThrow(Set<Integer> indices) {
    List<Instruction> reachable = indices.stream().map(instructions::get).toList();
    return reachable.stream().anyMatch(ThrowInstruction.class::isInstance)
        && reachable.stream().noneMatch(ReturnInstruction.class::isInstance);
  }

  private Set<Integer> findReachable(int startIndex) {
    return findReachable(startIndex, _ -> false);
  }

  /** Does not continue past an instruction that matches {@code endsPath}. */
  private Set<Integer> findReachable(int startIndex, Predicate<Instruction> endsPath) {
    Set<Integer> visited = new HashSet<>();
    Deque<Integer> pending = new ArrayDeque<>(List.of(startIndex));
    while (!pending.isEmpty()) {
      int index = pending.pop();
      if (visited.add(index) && !endsPath.test(instructions.get(index))) {
        getSuccessors(index).forEach(pending::push);
      }
    }
    return visited;
  }

  private Stream<Integer> getSuccessors(int index) {
    Instruction instruction = instructions.get(index);
    int nextIndex = index + instruction.sizeInBytes();
    return switch (instruction) {
      case ReturnInstruction _, ThrowInstruction _ -> Stream.empty();
      case BranchInstruction branch -> {
        int target = labelIndices.get(branch.target());
        boolean isJump = branch.opcode() == Opcode.GOTO || branch.opcode() == Opcode.GOTO_W;
        yield isJump ? Stream.of(target) : Stream.of(target, nextIndex);
      }
      case TableSwitchInstruction table -> getTargets(table.defaultTarget(), table.cases());
      case LookupSwitchInstruction lookup -> getTargets(lookup.defaultTarget(), lookup.cases());
      default -> Stream.of(nextIndex).filter(instructions::containsKey);
    };
  }

  private Stream<Integer> getTargets(Label defaultTarget, List<SwitchCase> cases) {
    return Stream.concat(Stream.of(defaultTarget), cases.stream().map(SwitchCase::target))
        .map(labelIndices::get);
  }
}
