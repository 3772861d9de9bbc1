package dev.shoal.yarn;

import java.io.IOException;
import java.nio.file.Path;
import org.apache.hadoop.yarn.conf.YarnConfiguration;

/** Runs the report server as on a cluster with Kerberos, which the minicluster does not have. */
public final class ReportServerMain {
  private ReportServerMain() {}

  /** Arguments: the report's path and its owner. */
  static void main(String[] arguments) throws IOException {
    ReportServer.start(new YarnConfiguration(), "127.0.0.1", Path.of(arguments[0]), arguments[1]);
  }
}
