package dev.shoal.yarn;

import java.util.Arrays;

/** The jar's entry point. It refuses a shoal command that has another protocol version. */
public final class Main {
  /** Must equal PROTOCOL_VERSION in the YARN backend's jvm.c. */
  private static final String PROTOCOL_VERSION = "3";

  private Main() {}

  /**
   * Arguments: the protocol version, "client", "master" or "claim", and that program's arguments.
   */
  public static void main(String[] arguments) {
    if (arguments.length < 2 || !PROTOCOL_VERSION.equals(arguments[0])) {
      System.out.println("incompatible");
      return;
    }
    String[] programArguments = Arrays.copyOfRange(arguments, 2, arguments.length);
    if ("master".equals(arguments[1])) {
      ApplicationMaster.runProgram(programArguments);
    } else if ("claim".equals(arguments[1])) {
      RecordStore.runProgram(programArguments);
    } else {
      Client.runProgram(programArguments);
    }
  }
}
