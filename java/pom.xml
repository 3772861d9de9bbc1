<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0"
    xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"
    xsi:schemaLocation="http://maven.apache.org/POM/4.0.0 https://maven.apache.org/xsd/maven-4.0.0.xsd">
  <modelVersion>4.0.0</modelVersion>

  <groupId>dev.shoal</groupId>
  <artifactId>shoal-parent</artifactId>
  <version>0.1.0</version>
  <packaging>pom</packaging>
  <description>Launch, reduce and serve for distributed training</description>

  <modules>
    <module>core</module>
    <module>yarn</module>
  </modules>

  <properties>
    <project.build.sourceEncoding>UTF-8</project.build.sourceEncoding>
    <maven.compiler.release>25</maven.compiler.release>
    <!-- The repository root, relative to a module's directory. -->
    <shoal.root>${project.basedir}/../..</shoal.root>
    <!-- CMake's build directory. Pass the absolute path of an existing build to reuse it. -->
    <shoal.build>${shoal.root}/java/target/native</shoal.build>
  </properties>

  <dependencies>
    <dependency>
      <groupId>org.junit.jupiter</groupId>
      <artifactId>junit-jupiter</artifactId>
      <version>6.1.3</version>
      <scope>test</scope>
    </dependency>
  </dependencies>

  <build>
    <plugins>
      <plugin>
        <artifactId>maven-enforcer-plugin</artifactId>
        <version>3.8.0</version>
        <executions>
          <execution>
            <id>require-tool-versions</id>
            <goals>
              <goal>enforce</goal>
            </goals>
            <configuration>
              <rules>
                <requireJavaVersion>
                  <version>25</version>
                </requireJavaVersion>
                <requireMavenVersion>
                  <version>3.10</version>
                </requireMavenVersion>
              </rules>
            </configuration>
          </execution>
        </executions>
      </plugin>
    </plugins>

    <pluginManagement>
      <plugins>
        <plugin>
          <artifactId>maven-clean-plugin</artifactId>
          <version>3.5.0</version>
        </plugin>
        <plugin>
          <artifactId>maven-resources-plugin</artifactId>
          <version>3.5.0</version>
        </plugin>
        <plugin>
          <artifactId>maven-compiler-plugin</artifactId>
          <version>3.16.0</version>
          <configuration>
            <compilerArgs>
              <arg>-Xlint:all</arg>
              <!-- Otherwise the yarn module's release 8 is itself a warning. -->
              <arg>-Xlint:-options</arg>
              <arg>-Werror</arg>
            </compilerArgs>
          </configuration>
        </plugin>
        <plugin>
          <artifactId>maven-surefire-plugin</artifactId>
          <version>3.7.0</version>
        </plugin>
        <plugin>
          <artifactId>maven-jar-plugin</artifactId>
          <version>3.5.1</version>
        </plugin>
        <plugin>
          <artifactId>maven-install-plugin</artifactId>
          <version>3.2.0</version>
        </plugin>
        <plugin>
          <groupId>org.codehaus.mojo</groupId>
          <artifactId>exec-maven-plugin</artifactId>
          <version>3.8.1</version>
        </plugin>

        <!-- Run on one module, these two cover all Java in the project:
             mvn -pl core fmt:format checkstyle:check -->
        <plugin>
          <groupId>com.spotify.fmt</groupId>
          <artifactId>fmt-maven-plugin</artifactId>
          <version>2.29</version>
          <configuration>
            <skipSourceDirectory>true</skipSourceDirectory>
            <skipTestSourceDirectory>true</skipTestSourceDirectory>
            <additionalSourceDirectories>
              <directory>${shoal.root}/java/core/src</directory>
              <directory>${shoal.root}/java/yarn/src</directory>
              <directory>${shoal.root}/bench/java</directory>
              <directory>${shoal.root}/examples/java</directory>
            </additionalSourceDirectories>
          </configuration>
          <dependencies>
            <dependency>
              <groupId>com.google.googlejavaformat</groupId>
              <artifactId>google-java-format</artifactId>
              <version>2.0.0</version>
            </dependency>
          </dependencies>
        </plugin>
        <plugin>
          <artifactId>maven-checkstyle-plugin</artifactId>
          <version>3.6.0</version>
          <configuration>
            <configLocation>${shoal.root}/java/checkstyle.xml</configLocation>
            <sourceDirectories>
              <directory>${shoal.root}/java/core/src</directory>
              <directory>${shoal.root}/java/yarn/src</directory>
              <directory>${shoal.root}/bench/java</directory>
              <directory>${shoal.root}/examples/java</directory>
            </sourceDirectories>
            <includeResources>false</includeResources>
            <includeTestResources>false</includeTestResources>
          </configuration>
          <dependencies>
            <dependency>
              <groupId>com.puppycrawl.tools</groupId>
              <artifactId>checkstyle</artifactId>
              <version>14.6.0</version>
            </dependency>
          </dependencies>
        </plugin>
      </plugins>
    </pluginManagement>
  </build>
</project>
