package dev.shoal.yarn;

import static java.net.HttpURLConnection.HTTP_BAD_METHOD;
import static java.net.HttpURLConnection.HTTP_FORBIDDEN;
import static java.net.HttpURLConnection.HTTP_NOT_FOUND;
import static java.net.HttpURLConnection.HTTP_OK;
import static java.nio.charset.StandardCharsets.UTF_8;

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import com.sun.net.httpserver.HttpsConfigurator;
import com.sun.net.httpserver.HttpsServer;
import java.io.IOException;
import java.io.InputStream;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.net.URLEncoder;
import java.net.UnknownHostException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.security.GeneralSecurityException;
import java.security.KeyStore;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.Executors;
import javax.net.ssl.KeyManagerFactory;
import javax.net.ssl.SSLContext;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.webapp.util.WebAppUtils;

/** Serves the job's report at the tracking URL, only to YARN's web proxy. */
final class ReportServer {
  private static final int THREAD_COUNT = 2;

  // Hadoop's constants for these names do not exist before 3.3.
  private static final String HTTPS_POLICY_KEY = "yarn.resourcemanager.application-https.policy";
  private static final String KEY_STORE_VARIABLE = "KEYSTORE_FILE_LOCATION";
  private static final String KEY_STORE_PASSWORD_VARIABLE = "KEYSTORE_PASSWORD";

  private final Configuration conf;
  private final Path report;
  private final String owner;

  private ReportServer(Configuration conf, Path report, String owner) {
    this.conf = conf;
    this.report = report;
    this.owner = owner;
  }

  /**
   * Starts a server on a free port of {@code host}, and returns its URL. Unless {@code owner} is
   * null, only that user of the proxy is served.
   */
  static String start(Configuration conf, String host, Path report, String owner)
      throws IOException {
    // Without this timeout, an incomplete request would occupy a thread indefinitely.
    System.setProperty("sun.net.httpserver.maxReqTime", "10");
    InetSocketAddress address = new InetSocketAddress(host, 0);
    boolean isHttps = shouldUseHttps(conf);
    HttpServer server = isHttps ? createHttpsServer(address) : HttpServer.create(address, 0);
    server.createContext("/", new ReportServer(conf, report, owner)::handleRequest);
    server.setExecutor(Executors.newFixedThreadPool(THREAD_COUNT));
    server.start();
    String url =
        (isHttps ? "https://" : "http://") + host + ":" + server.getAddress().getPort() + "/";
    System.err.println("serving the report to YARN's proxy at " + url);
    return url;
  }

  /**
   * YARN provides a key store if its HTTPS policy is LENIENT or STRICT. A proxy that runs outside
   * the ResourceManager cannot verify that certificate, so it gets HTTP where the policy allows it.
   */
  private static boolean shouldUseHttps(Configuration conf) {
    return System.getenv(KEY_STORE_VARIABLE) != null
        && (conf.getTrimmed(YarnConfiguration.PROXY_ADDRESS, "").isEmpty()
            || "STRICT".equals(conf.get(HTTPS_POLICY_KEY)));
  }

  private static HttpsServer createHttpsServer(InetSocketAddress address) throws IOException {
    String path = System.getenv(KEY_STORE_VARIABLE);
    char[] password = System.getenv(KEY_STORE_PASSWORD_VARIABLE).toCharArray();
    try (InputStream in = Files.newInputStream(Paths.get(path))) {
      KeyStore keyStore = KeyStore.getInstance("JKS");
      keyStore.load(in, password);
      KeyManagerFactory keys =
          KeyManagerFactory.getInstance(KeyManagerFactory.getDefaultAlgorithm());
      keys.init(keyStore, password);
      SSLContext context = SSLContext.getInstance("TLS");
      context.init(keys.getKeyManagers(), null, null);
      HttpsServer server = HttpsServer.create(address, 0);
      server.setHttpsConfigurator(new HttpsConfigurator(context));
      return server;
    } catch (GeneralSecurityException e) {
      throw new IOException("cannot use YARN's key store " + path, e);
    }
  }

  private void handleRequest(HttpExchange exchange) throws IOException {
    if (!isProxy(exchange.getRemoteAddress().getAddress())) {
      sendError(exchange, HTTP_FORBIDDEN, "Open this page through the application's tracking URL.");
    } else if (owner != null && !isForOwner(exchange)) {
      sendError(exchange, HTTP_FORBIDDEN, "Only the job's owner may see this page.");
    } else if (!"GET".equals(exchange.getRequestMethod())) {
      sendError(exchange, HTTP_BAD_METHOD, "Only GET is supported.");
    } else if (!"/".equals(exchange.getRequestURI().getPath()) || !Files.exists(report)) {
      sendError(exchange, HTTP_NOT_FOUND, "Page not found.");
    } else {
      sendResponse(exchange, HTTP_OK, "text/html", Files.readAllBytes(report));
    }
  }

  private boolean isProxy(InetAddress clientAddress) {
    for (String proxy : WebAppUtils.getProxyHostsAndPortsForAmFilter(conf)) {
      try {
        String host = proxy.replaceFirst(":\\d+$", "");
        if (Arrays.asList(InetAddress.getAllByName(host)).contains(clientAddress)) {
          return true;
        }
      } catch (UnknownHostException e) {
        System.err.println("cannot resolve YARN's proxy: " + e.getMessage());
      }
    }
    return false;
  }

  /**
   * The proxy sets this cookie to the URL-encoded name of the authenticated user, and forwards no
   * cookies of the client.
   */
  private boolean isForOwner(HttpExchange exchange) throws IOException {
    List<String> cookies = exchange.getRequestHeaders().get("Cookie");
    return cookies != null && cookies.contains("proxy-user=" + URLEncoder.encode(owner, "ASCII"));
  }

  private static void sendError(HttpExchange exchange, int status, String message)
      throws IOException {
    sendResponse(exchange, status, "text/plain", (message + "\n").getBytes(UTF_8));
  }

  private static void sendResponse(HttpExchange exchange, int status, String type, byte[] body)
      throws IOException {
    try {
      exchange.getResponseHeaders().set("Content-Type", type + "; charset=utf-8");
      exchange.getResponseHeaders().set("Cache-Control", "no-store");
      exchange.sendResponseHeaders(status, body.length);
      exchange.getResponseBody().write(body);
    } finally {
      exchange.close();
    }
  }
}
