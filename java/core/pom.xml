<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0"
    xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
    xsi:schemaLocation="http://maven.apache.org/POM/4.0.0 https://maven.apache.org/xsd/maven-4.0.0.xsd">
  <modelVersion>4.0.0</modelVersion>

  <parent>
    <groupId>dev.shoal</groupId>
    <artifactId>shoal-parent</artifactId>
    <version>0.1.0</version>
  </parent>
  <artifactId>shoal</artifactId>
  <description>Servers, groups, clients and the driver, with their native code</description>

  <properties>
    <!-- Tests with these tags need TensorFlow and GCC's LeakSanitizer. scripts/test runs them. -->
    <excludedGroups>tensorflow,leaks</excludedGroups>
  </properties>

  <dependencies>
    <!-- For TensorFlow's own ServerDef. 1.2.0 does not resolve: Maven Central lacks its parent POM. -->
    <dependency>
      <groupId>org.tensorflow</groupId>
      <artifactId>tensorflow-core-native</artifactId>
      <version>1.1.0</version>
      <scope>test</scope>
      <exclusions>
        <exclusion>
          <groupId>org.bytedeco</groupId>
          <artifactId>*</artifactId>
        </exclusion>
      </exclusions>
    </dependency>
  </dependencies>

  <build>
    <resources>
      <resource>
        <directory>${shoal.build}/bundle</directory>
        <targetPath>dev/shoal/native/${os.name}-${os.arch}</targetPath>
        <includes>
          <include>libshoal.so</include>
          <include>lib*.so.*</include>
          <include>libraries.txt</include>
        </includes>
      </resource>
      <resource>
        <directory>${shoal.build}/bundle/licenses</directory>
        <targetPath>META-INF/licenses</targetPath>
      </resource>
      <resource>
        <directory>${shoal.root}</directory>
        <targetPath>META-INF</targetPath>
        <includes>
          <include>LICENSE</include>
        </includes>
      </resource>
    </resources>

    <plugins>
      <plugin>
        <groupId>org.codehaus.mojo</groupId>
        <artifactId>exec-maven-plugin</artifactId>
        <executions>
          <execution>
            <id>native</id>
            <phase>generate-resources</phase>
            <goals>
              <goal>exec</goal>
            </goals>
            <configuration>
              <executable>sh</executable>
              <arguments>
                <argument>-ec</argument>
                <argument>
                  cmake -S "$1" -B "$2" --log-level=WARNING > /dev/null
                  cmake --build "$2" --target shoal_jar_library --parallel "$(nproc)"
                </argument>
                <argument>sh</argument>
                <argument>${shoal.root}</argument>
                <argument>${shoal.build}</argument>
              </arguments>
            </configuration>
          </execution>
        </executions>
      </plugin>
      <plugin>
        <artifactId>maven-surefire-plugin</artifactId>
        <configuration>
          <argLine>--enable-native-access=ALL-UNNAMED -XX:+DisplayVMOutputToStderr -XX:TieredStopAtLevel=1</argLine>
          <systemPropertyVariables>
            <shoal.command>${shoal.build}/bin/shoal</shoal.command>
            <shoal.root>${shoal.root}</shoal.root>
            <junit.jupiter.execution.timeout.default>3m</junit.jupiter.execution.timeout.default>
          </systemPropertyVariables>
        </configuration>
      </plugin>
      <plugin>
        <artifactId>maven-jar-plugin</artifactId>
        <configuration>
          <archive>
            <manifestEntries>
              <Automatic-Module-Name>dev.shoal</Automatic-Module-Name>
            </manifestEntries>
          </archive>
        </configuration>
      </plugin>
    </plugins>
  </build>
</project>
