package dev.shoal;

import static dev.shoal.NativeLibrary.allocateString;
import static dev.shoal.NativeLibrary.invoke;
import static dev.shoal.NativeLibrary.invokeChecked;
import static dev.shoal.NativeLibrary.invokeVoid;
import static dev.shoal.NativeLibrary.link;
import static dev.shoal.NativeLibrary.linkFallible;
import static dev.shoal.NativeLibrary.linkVoid;
import static dev.shoal.NativeLibrary.readString;
import static java.lang.foreign.ValueLayout.ADDRESS;
import static java.lang.foreign.ValueLayout.JAVA_BYTE;
import static java.lang.foreign.ValueLayout.JAVA_INT;
import static java.lang.foreign.ValueLayout.JAVA_LONG;

import java.lang.foreign.Arena;
import java.lang.foreign.MemorySegment;
import java.lang.invoke.MethodHandle;

/** Binds include/shoal/server.h. See {@link NativeLibrary}. */
final class NativeServer {
  private static final MethodHandle SHOAL_SERVER_NEW =
      linkFallible("shoal_server_new", ADDRESS, JAVA_LONG, ADDRESS, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_SERVER_NEW_FROM_JSON =
      linkFallible(
          "shoal_server_new_from_json", ADDRESS, ADDRESS, JAVA_INT, ADDRESS, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_SERVER_ALLOW_USER =
      linkFallible("shoal_server_allow_user", ADDRESS, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_SERVER_START =
      linkFallible("shoal_server_start", ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_SERVER_STOP =
      linkFallible("shoal_server_stop", ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_SERVER_JOIN =
      linkFallible("shoal_server_join", ADDRESS, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_SERVER_TARGET =
      link("shoal_server_target", ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_SERVER_ENGINE =
      link("shoal_server_engine", JAVA_INT, ADDRESS);
  private static final MethodHandle SHOAL_SERVER_FREE = linkVoid("shoal_server_free", ADDRESS);

  private NativeServer() {}

  /** Returns a new server for a serialized ServerDef and a {@code shoal_server_options}. */
  static MemorySegment create(Arena arena, byte[] serverDef, MemorySegment options) {
    MemorySegment definition = arena.allocateFrom(JAVA_BYTE, serverDef);
    MemorySegment out = arena.allocate(ADDRESS);
    invokeChecked(error ->
        (int) SHOAL_SERVER_NEW.invokeExact(definition, definition.byteSize(), options, out, error));
    return out.get(ADDRESS, 0);
  }

  /** Returns a new server for a cluster or TF_CONFIG in JSON. {@code jobName} may be null. */
  static MemorySegment createFromJson(
      Arena arena, String cluster, String jobName, int taskIndex, MemorySegment options) {
    MemorySegment json = allocateString(arena, cluster);
    MemorySegment job = allocateString(arena, jobName);
    MemorySegment out = arena.allocate(ADDRESS);
    invokeChecked(error ->
        (int) SHOAL_SERVER_NEW_FROM_JSON.invokeExact(json, job, taskIndex, options, out, error));
    return out.get(ADDRESS, 0);
  }

  static void allowUser(Arena arena, MemorySegment server, String user) {
    MemorySegment name = allocateString(arena, user);
    invokeChecked(error -> (int) SHOAL_SERVER_ALLOW_USER.invokeExact(server, name, error));
  }

  static void start(MemorySegment server) {
    invokeChecked(error -> (int) SHOAL_SERVER_START.invokeExact(server, error));
  }

  static void stop(MemorySegment server) {
    invokeChecked(error -> (int) SHOAL_SERVER_STOP.invokeExact(server, error));
  }

  static void join(MemorySegment server) {
    invokeChecked(
        error -> (int) SHOAL_SERVER_JOIN.invokeExact(server, NativeLibrary.INTERRUPT, error));
  }

  static String getTarget(MemorySegment server) {
    return readString(invoke(() -> (MemorySegment) SHOAL_SERVER_TARGET.invokeExact(server)));
  }

  static Server.Engine getEngine(MemorySegment server) {
    return Server.Engine.values()[invoke(() -> (int) SHOAL_SERVER_ENGINE.invokeExact(server))];
  }

  static void free(MemorySegment server) {
    invokeVoid(() -> {
      SHOAL_SERVER_FREE.invokeExact(server);
    });
  }
}
