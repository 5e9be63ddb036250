<!-- The jars of a Kafka broker, for the native launcher, and of Avro, for the Java producer's test. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>backtrail</groupId>
  <artifactId>native-kafka</artifactId>
  <version>1</version>
  <dependencies>
    <dependency><groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>4.3.2</version></dependency>
    <dependency><groupId>org.apache.avro</groupId><artifactId>avro</artifactId><version>1.12.2</version></dependency>
  </dependencies>
</project>
