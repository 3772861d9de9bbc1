package dev.shoal;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNotEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.lang.foreign.AddressLayout;
import java.lang.foreign.MemoryLayout;
import java.lang.foreign.MemorySegment;
import java.lang.foreign.StructLayout;
import java.lang.foreign.ValueLayout;
import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodType;
import java.lang.reflect.Field;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.TreeMap;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/**
 * Checks the Java declarations of structs, enums and functions against include/shoal. Each test
 * turns the declarations into static assertions and runs the C compiler on them.
 */
class NativeAbiTest {
  private static final Path INCLUDE_DIRECTORY =
      Path.of(System.getProperty("shoal.root"), "include");

  private static final String PREAMBLE =
      """
      #include <shoal/shoal.h>
      #define FIELD(type, name) (((type *)0)->name)
      #define IS_POINTER(value) (__builtin_classify_type(value) == __builtin_classify_type((void *)0))
      #define IS_DOUBLE(value) _Generic(value, double: 1, default: 0)
      """;

  @TempDir Path directory;

  private final List<String> conditions = new ArrayList<>();

  @Test
  void structLayoutsMatchTheHeaders() throws Exception {
    for (StructLayout struct : readConstants(Structs.class, StructLayout.class).values()) {
      String type = struct.name().orElseThrow();
      require("sizeof(%s) == %d", type, struct.byteSize());
      require("_Alignof(%s) == %d", type, struct.byteAlignment());
      for (MemoryLayout member : struct.memberLayouts()) {
        member.name().ifPresent(name -> requireField(struct, name, member));
      }
    }
    compileConditions();
  }

  @Test
  void enumValuesMatchTheHeaders() throws Exception {
    requireOrdinals("SHOAL_", Code.values());
    requireOrdinals("SHOAL_", Op.values());
    requireOrdinals("SHOAL_", Optimizer.Kind.values());
    requireOrdinals("SHOAL_INITIALIZER_", Initializer.Kind.values());
    requireOrdinals("SHOAL_ENGINE_", Server.Engine.values());
    for (DataType type : DataType.values()) {
      require("SHOAL_%s == %d", type.name(), type.nativeValue);
    }
    for (CollectiveArguments.Kind kind : CollectiveArguments.Kind.values()) {
      require("SHOAL_%s == %d", kind.name(), kind.nativeValue);
    }
    require("SHOAL_BARRIER == %d", NativeGroup.BARRIER);
    require("SHOAL_BROADCAST_BYTES == %d", NativeGroup.BROADCAST_BYTES);
    require("SHOAL_SYNC == %d", NativeGroup.SYNC);
    require("SHOAL_ANY_SOURCE == (uint32_t)%d", Group.ANY_SOURCE);
    compileConditions();
  }

  @Test
  void functionSignaturesMatchTheHeaders() throws Exception {
    requireSignatures(NativeClient.class, "client.h");
    requireSignatures(NativeDriver.class, "driver.h");
    requireSignatures(NativeEmbeddingTable.class, "embedding_table.h");
    requireSignatures(NativeGroup.class, "group.h");
    requireSignatures(NativeServer.class, "server.h");
    compileConditions();
  }

  @Test
  void mismatchIsDetected() {
    requireField(Structs.STATE, "data", ValueLayout.JAVA_LONG);
    String output = assertThrows(AssertionError.class, this::compileConditions).getMessage();
    assertTrue(output.contains("static assertion failed"), output);
  }

  private void require(String format, Object... arguments) {
    conditions.add(String.format(Locale.ROOT, format, arguments));
  }

  private void requireOrdinals(String prefix, Enum<?>[] constants) {
    for (Enum<?> constant : constants) {
      require("%s%s == %d", prefix, constant.name(), constant.ordinal());
    }
  }

  private void requireField(StructLayout struct, String name, MemoryLayout member) {
    String type = struct.name().orElseThrow();
    String field = "FIELD(%s, %s)".formatted(type, name);
    require("offsetof(%s, %s) == %d", type, name, Structs.offsetOf(struct, name));
    require("sizeof %s == %d", field, member.byteSize());
    if (member instanceof ValueLayout) {
      require("%sIS_POINTER(%s)", member instanceof AddressLayout ? "" : "!", field);
      require("%sIS_DOUBLE(%s)", member instanceof ValueLayout.OfDouble ? "" : "!", field);
    }
  }

  private void requireSignatures(Class<?> binding, String headerName)
      throws IOException, IllegalAccessException {
    String header = Files.readString(INCLUDE_DIRECTORY.resolve("shoal").resolve(headerName));
    readConstants(binding, MethodHandle.class)
        .forEach((name, handle) ->
            requireSignature(header, name.toLowerCase(Locale.ROOT), handle.type()));
  }

  private void requireSignature(String header, String function, MethodType type) {
    Matcher prototype =
        Pattern.compile("SHOAL_API\\s+([\\w\\s*]+)\\b" + function + "\\(([^)]*)\\)")
            .matcher(header);
    assertTrue(prototype.find(), "no prototype for " + function);
    requireType(function, prototype.group(1) + "result", type.returnType());
    String[] parameters = prototype.group(2).split(",");
    assertEquals(parameters.length, type.parameterCount(), function);
    for (int i = 0; i < parameters.length; i++) {
      requireType(function, parameters[i].strip(), type.parameterType(i));
    }
  }

  /** Requires that {@code declaration}, such as "uint32_t peer", is passed as {@code carrier}. */
  private void requireType(String function, String declaration, Class<?> carrier) {
    String context = function + ": " + declaration;
    assertEquals(declaration.equals("void result"), carrier == void.class, context);
    assertEquals(declaration.contains("*"), carrier == MemorySegment.class, context);
    if (carrier.isPrimitive() && carrier != void.class) {
      int sizeBytes = Map.of(boolean.class, 1, int.class, 4, long.class, 8).get(carrier);
      require("sizeof(struct { %s; }) == %d /* %s */", declaration, sizeBytes, function);
    }
  }

  /** Returns the static fields of {@code owner} that have {@code type}, by name. */
  private static <T> Map<String, T> readConstants(Class<?> owner, Class<T> type)
      throws IllegalAccessException {
    Map<String, T> constants = new TreeMap<>();
    for (Field field : owner.getDeclaredFields()) {
      if (field.getType() == type) {
        field.setAccessible(true);
        constants.put(field.getName(), type.cast(field.get(null)));
      }
    }
    assertNotEquals(Map.of(), constants);
    return constants;
  }

  private void compileConditions() throws IOException, InterruptedException {
    StringBuilder source = new StringBuilder(PREAMBLE);
    conditions.forEach(
        condition -> source.append("_Static_assert(%s, \"\");\n".formatted(condition)));
    Path file = Files.writeString(directory.resolve("abi.c"), source);
    Subprocesses.run(
        new ProcessBuilder("cc", "-fsyntax-only", "-I" + INCLUDE_DIRECTORY, file.toString()));
  }
}
