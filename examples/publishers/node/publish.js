// Sends one task or intervention to Handrail, and prints the reply.
import { randomUUID } from "node:crypto";
import amqp from "amqplib";

const [exchange, body] = process.argv.slice(2);
const { AMQP_URL, HANDRAIL_NAMESPACE = "handrail" } = process.env;
if (!AMQP_URL || !["tasks", "interventions"].includes(exchange) || !body) {
  console.error("usage: AMQP_URL=amqp://... node publish.js tasks|interventions JSON");
  process.exit(2);
}

function fail(error) {
  console.error(error?.message ?? "the connection was closed");
  process.exit(1);
}

try {
  const connection = await amqp.connect(AMQP_URL);
  connection.on("error", fail).on("close", fail);
  const channel = await connection.createConfirmChannel();
  channel.on("error", fail);
  // The broker confirms a message that no queue took, but returns it first.
  channel.on("return", () => fail(new Error("no queue took the message")));

  // This reply queue is deleted with the connection. A real service would use a durable queue.
  const { queue } = await channel.assertQueue("", { exclusive: true });
  const id = randomUUID();
  channel.publish(`${HANDRAIL_NAMESPACE}.${exchange}`, "", Buffer.from(body), {
    contentType: "application/json",
    persistent: true,
    mandatory: true,
    messageId: id, // Sending again under the same id is harmless.
    correlationId: id,
    replyTo: queue,
    timestamp: Math.floor(Date.now() / 1000),
    userId: decodeURIComponent(new URL(AMQP_URL).username), // Identifies the tenant.
  });
  await channel.waitForConfirms(); // From here on, the message is not lost.

  const reply = await new Promise((resolve) => {
    const take = (message) => message?.properties.correlationId === id && resolve(message);
    channel.consume(queue, take, { noAck: true });
  });
  console.log(reply.content.toString());
  const { status, applied } = JSON.parse(reply.content);
  process.exitCode = status === "rejected" || applied === false ? 1 : 0;
  await connection.off("close", fail).close();
} catch (error) {
  fail(error);
}
