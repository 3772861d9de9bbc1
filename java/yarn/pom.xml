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
  <artifactId>shoal-yarn</artifactId>
  <description>The YARN client and ApplicationMaster that the shoal command runs</description>

  <properties>
    <!-- This jar runs in the cluster's JVM, which is Java 8 on many Hadoop 3 clusters. -->
    <maven.compiler.release>8</maven.compiler.release>
    <maven.compiler.testRelease>25</maven.compiler.testRelease>
    <hadoop.version>3.5.0</hadoop.version>
    <shoal.test.sources>src/test/java</shoal.test.sources>
  </properties>

  <dependencies>
    <!-- Provided by the cluster at run time. -->
    <dependency>
      <groupId>org.apache.hadoop</groupId>
      <artifactId>hadoop-client-api</artifactId>
      <version>${hadoop.version}</version>
      <scope>provided</scope>
    </dependency>
  </dependencies>

  <build>
    <finalName>shoal-yarn</finalName>
    <testSourceDirectory>${shoal.test.sources}</testSourceDirectory>
  </build>

  <profiles>
    <!-- Builds the cluster of the tests and the demo, and puts Hadoop's jars in target/hadoop. -->
    <profile>
      <id>minicluster</id>
      <properties>
        <shoal.test.sources>src/minicluster/java</shoal.test.sources>
      </properties>
      <dependencies>
        <dependency>
          <groupId>org.apache.hadoop</groupId>
          <artifactId>hadoop-client-minicluster</artifactId>
          <version>${hadoop.version}</version>
          <scope>test</scope>
        </dependency>
        <!-- These depend on each other through version ranges, so each is pinned. -->
        <dependency>
          <groupId>org.bouncycastle</groupId>
          <artifactId>bcpkix-jdk18on</artifactId>
          <version>1.87</version>
          <scope>test</scope>
          <exclusions>
            <exclusion>
              <groupId>*</groupId>
              <artifactId>*</artifactId>
            </exclusion>
          </exclusions>
        </dependency>
        <dependency>
          <groupId>org.bouncycastle</groupId>
          <artifactId>bcutil-jdk18on</artifactId>
          <version>1.87</version>
          <scope>test</scope>
          <exclusions>
            <exclusion>
              <groupId>*</groupId>
              <artifactId>*</artifactId>
            </exclusion>
          </exclusions>
        </dependency>
        <dependency>
          <groupId>org.bouncycastle</groupId>
          <artifactId>bcprov-jdk18on</artifactId>
          <version>1.87</version>
          <scope>test</scope>
        </dependency>
        <!-- Hadoop needs the javax.xml.bind packages and SLF4J 1.7, which later releases replace. -->
        <dependency>
          <groupId>jakarta.xml.bind</groupId>
          <artifactId>jakarta.xml.bind-api</artifactId>
          <version>2.3.3</version>
          <scope>test</scope>
        </dependency>
        <dependency>
          <groupId>org.slf4j</groupId>
          <artifactId>slf4j-reload4j</artifactId>
          <version>1.7.36</version>
          <scope>test</scope>
        </dependency>
      </dependencies>
      <build>
        <plugins>
          <plugin>
            <artifactId>maven-dependency-plugin</artifactId>
            <version>3.11.0</version>
            <executions>
              <execution>
                <phase>package</phase>
                <goals>
                  <goal>copy-dependencies</goal>
                </goals>
                <configuration>
                  <outputDirectory>${project.build.directory}/hadoop</outputDirectory>
                  <stripVersion>true</stripVersion>
                </configuration>
              </execution>
            </executions>
          </plugin>
        </plugins>
      </build>
    </profile>
  </profiles>
</project>
