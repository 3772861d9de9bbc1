package dev.shoal.yarn;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.Collections;
import java.util.HashMap;
import java.util.Map;
import org.apache.hadoop.io.DataOutputBuffer;
import org.apache.hadoop.io.Text;
import org.apache.hadoop.security.Credentials;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.yarn.api.records.ContainerLaunchContext;
import org.apache.hadoop.yarn.api.records.LocalResource;
import org.apache.hadoop.yarn.security.AMRMTokenIdentifier;

/** Builds launch contexts. YARN's shell expands and logs a container's command and environment. */
final class ContainerLaunch {
  private static final String MASTER_SECRET_PREFIX = "yarn.application.am.";

  private ContainerLaunch() {}

  /**
   * Returns a context that runs the staged shoal command with {@code arguments}, which must contain
   * no user input.
   */
  static ContainerLaunchContext createContext(
      String arguments,
      Map<String, LocalResource> resources,
      Map<String, String> variables,
      Credentials credentials)
      throws IOException {
    Map<String, String> environment = new HashMap<>(variables);
    if (!UserGroupInformation.isSecurityEnabled()) {
      environment.put("HADOOP_USER_NAME", UserGroupInformation.getCurrentUser().getUserName());
    }
    String command =
        String.format(
            "LD_LIBRARY_PATH=%1$s/lib:{{LD_LIBRARY_PATH}} exec %1$s/bin/shoal %2$s <LOG_DIR>"
                + " >><LOG_DIR>/stdout 2>><LOG_DIR>/stderr",
            StagingDirectory.RUNTIME, arguments);
    return ContainerLaunchContext.newInstance(
        resources,
        environment,
        Collections.singletonList(command),
        null,
        serializeTokens(credentials),
        null);
  }

  /**
   * Omits the AMRM token and the TLS keys, with which a task could act as the ApplicationMaster.
   */
  private static ByteBuffer serializeTokens(Credentials credentials) throws IOException {
    Credentials taskCredentials = new Credentials(credentials);
    taskCredentials
        .getAllTokens()
        .removeIf(token -> AMRMTokenIdentifier.KIND_NAME.equals(token.getKind()));
    for (Text alias : credentials.getAllSecretKeys()) {
      if (alias.toString().startsWith(MASTER_SECRET_PREFIX)) {
        taskCredentials.removeSecretKey(alias);
      }
    }
    try (DataOutputBuffer buffer = new DataOutputBuffer()) {
      taskCredentials.writeTokenStorageToStream(buffer);
      return ByteBuffer.wrap(buffer.getData(), 0, buffer.getLength());
    }
  }
}
