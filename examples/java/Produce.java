// A Backtrail producer on the stock Kafka and Avro libraries, following docs/formats.md.
//   java -cp 'JARS/*' Produce.java event.v1.avsc BROKERS TOPIC

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.*;
import java.nio.*;
import java.security.*;
import java.util.*;
import org.apache.avro.*;
import org.apache.avro.generic.*;
import org.apache.avro.io.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.serialization.ByteArraySerializer;

public class Produce {
  static Schema event;
  static KafkaProducer<byte[], byte[]> kafka;
  static String topic;
  static final String runId = UUID.randomUUID().toString(), writer = "java";
  static final byte[] salt = SecureRandom.getSeed(16);
  static byte[] prev = {};
  static long seq = 0;

  static GenericRecord record(Schema schema, Map<String, ?> fields) {
    var builder = new GenericRecordBuilder(schema);
    fields.forEach(builder::set);
    return builder.build();
  }

  static Schema itemsOf(Schema owner, String field) {
    return owner.getField(field).schema().getElementType();
  }

  /** Sends one event with at most one JSON payload and one edge, and returns its id. */
  static String emit(String type, Map<String, ?> body, String name, String json, String observedBy) throws Exception {
    List<GenericRecord> refs = new ArrayList<>(), payloads = new ArrayList<>(), edges = new ArrayList<>();
    if (name != null) {
      byte[] data = json.getBytes(UTF_8);
      var digest = MessageDigest.getInstance("SHA-256");
      digest.update(salt);
      refs.add(record(itemsOf(event, "refs"), Map.of("name", name, "encoding", "json", "tier", 1L, "size", (long) data.length,
          "digest", ByteBuffer.wrap(digest.digest(data)), "withheld", "", "redacted", false, "lossy", false)));
      Schema payload = itemsOf(event, "payloads");
      var part = record(itemsOf(payload, "parts"),
          Map.of("base_seq", -1L, "base_name", "", "offset", 0L, "length", 0L, "literal", ByteBuffer.wrap(data)));
      payloads.add(record(payload, Map.of("name", name, "salt", ByteBuffer.wrap(salt), "parts", List.of(part))));
    }
    if (observedBy != null) edges.add(record(itemsOf(event, "edges"), Map.of("kind", "OBSERVED_BY", "target", observedBy)));
    Schema bodies = event.getField("body").schema();
    var fields = new HashMap<String, Object>(Map.of("tenant", "default", "run_id", runId, "writer", writer, "seq", seq,
        "prev", ByteBuffer.wrap(prev), "time_us", System.currentTimeMillis() * 1000, "edges", edges, "refs", refs,
        "payloads", payloads, "body", record(bodies.getTypes().get(bodies.getIndexNamed("backtrail." + type)), body)));

    var out = new ByteArrayOutputStream();
    out.write(new byte[] {(byte) 0xC3, 0x01});
    out.write(SchemaNormalization.parsingFingerprint("CRC-64-AVRO", event));
    var encoder = EncoderFactory.get().directBinaryEncoder(out, null);
    for (Schema.Field field : event.getFields()) {
      // The event's hash covers everything before its last field.
      if (field.name().equals("payloads")) prev = MessageDigest.getInstance("SHA-256").digest(out.toByteArray());
      new GenericDatumWriter<Object>(field.schema()).write(fields.getOrDefault(field.name(), ""), encoder);
    }
    kafka.send(new ProducerRecord<>(topic, ("default/" + runId).getBytes(UTF_8), out.toByteArray())).get();
    return writer + ":" + seq++;
  }

  public static void main(String[] args) throws Exception {
    event = new Schema.Parser().parse(new File(args[0]));
    topic = args[2];
    kafka = new KafkaProducer<>(Map.of("bootstrap.servers", args[1], "acks", "all", "enable.metrics.push", "false"),
        new ByteArraySerializer(), new ByteArraySerializer());
    emit("Task", Map.of("name", "forecaster"), "task", "{\"city\":\"Bergen\"}", null);
    String action = emit("ToolAction", Map.of("name", "weather", "version", "1"), "arguments", "{\"city\":\"Bergen\"}", null);
    emit("Observation", Map.of("name", "weather", "source", "weather"), "result", "\"rain\"", action);
    emit("Outcome", Map.of(), "result", "\"Take an umbrella.\"", null);
    emit("Close", Map.of("count", seq, "head", HexFormat.of().formatHex(prev)), null, null, null);
    kafka.close();
    System.out.println(runId);
  }
}
