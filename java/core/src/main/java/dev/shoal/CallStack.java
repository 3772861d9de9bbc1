package dev.shoal;

import java.io.IOException;
import java.io.InputStream;
import java.lang.StackWalker.StackFrame;
import java.lang.classfile.ClassFile;
import java.lang.classfile.MethodModel;
import java.util.List;
import java.util.Optional;

/**
 * A snapshot of the application's frames on a thread's stack.
 *
 * <p>Java does not tell {@code close()} whether its block is being left by an exception. However,
 * try-with-resources and {@code finally} compile to one call for the normal path and another inside
 * an exception handler, so the bytecode index of the calling frame distinguishes them.
 */
final class CallStack {
  private static final StackWalker WALKER =
      StackWalker.getInstance(StackWalker.Option.RETAIN_CLASS_REFERENCE);

  private final List<StackFrame> frames;

  private CallStack(List<StackFrame> frames) {
    this.frames = frames;
  }

  static CallStack capture() {
    return new CallStack(
        WALKER.walk(frames -> frames.filter(CallStack::isApplicationFrame).toList()));
  }

  /**
   * Returns whether a frame is in a handler that propagates an exception. A handler that was
   * already running in {@code earlier} does not count. Neither does a frame with no class file.
   */
  boolean isUnwindingSince(CallStack earlier) {
    for (StackFrame frame : frames) {
      List<Integer> earlierIndices =
          earlier.frames.stream()
              .filter(other -> isSameMethod(frame, other))
              .map(StackFrame::getByteCodeIndex)
              .toList();
      // A frame that has not advanced cannot have entered a handler, so its class is not read.
      int index = frame.getByteCodeIndex();
      if (!earlierIndices.contains(index)
          && readControlFlow(frame)
              .filter(flow -> flow.isCallInThrowingHandler(index, earlierIndices))
              .isPresent()) {
        return true;
      }
    }
    return false;
  }

  private static boolean isApplicationFrame(StackFrame frame) {
    Module module = frame.getDeclaringClass().getModule();
    return !frame.isNativeMethod() && !(module.isNamed() && module.getName().startsWith("java."));
  }

  private static boolean isSameMethod(StackFrame left, StackFrame right) {
    return left.getDeclaringClass() == right.getDeclaringClass()
        && left.getMethodName().equals(right.getMethodName())
        && left.getDescriptor().equals(right.getDescriptor());
  }

  private static Optional<ControlFlow> readControlFlow(StackFrame frame) {
    String resource = "/" + frame.getClassName().replace('.', '/') + ".class";
    try (InputStream stream = frame.getDeclaringClass().getResourceAsStream(resource)) {
      if (stream == null) {
        return Optional.empty();
      }
      return ClassFile.of().parse(stream.readAllBytes()).methods().stream()
          .filter(method -> method.methodName().equalsString(frame.getMethodName()))
          .filter(method -> method.methodType().equalsString(frame.getDescriptor()))
          .findFirst()
          .flatMap(MethodModel::code)
          .map(ControlFlow::new);
    } catch (IOException | IllegalArgumentException _) {
      return Optional.empty(); // The class file is unreadable or malformed.
    }
  }
}
