import com.rabbitmq.client.AMQP;
import com.rabbitmq.client.Channel;
import com.rabbitmq.client.Connection;
import com.rabbitmq.client.ConnectionFactory;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.util.Date;
import java.util.UUID;
import java.util.concurrent.CompletableFuture;

/** Sends one task or intervention to Handrail, and prints the reply. */
public class Publish {
    public static void main(String[] args) throws Exception {
        String url = System.getenv("AMQP_URL");
        // Given amqps://, the client would trust any certificate. For TLS, first call
        // useSslProtocol(SSLContext.getDefault()) and enableHostnameVerification() on the factory.
        if (url == null || !url.startsWith("amqp://") || args.length != 2) {
            System.err.println("usage: AMQP_URL=amqp://... java Publish.java tasks|interventions JSON");
            System.exit(2);
        }
        String exchange = System.getenv().getOrDefault("HANDRAIL_NAMESPACE", "handrail") + "." + args[0];

        ConnectionFactory factory = new ConnectionFactory();
        factory.setUri(url.replaceFirst("/$", "")); // The client reads a lone slash as an empty vhost.
        factory.setAutomaticRecoveryEnabled(false);

        try (Connection connection = factory.newConnection()) {
            Channel channel = connection.createChannel();
            channel.confirmSelect();
            CompletableFuture<byte[]> reply = new CompletableFuture<>();
            channel.addShutdownListener(reply::completeExceptionally);
            // The broker confirms a message that no queue took, but returns it first.
            channel.addReturnListener(
                returned -> reply.completeExceptionally(new IOException("no queue took the message")));

            // This reply queue is deleted with the connection. A real service would use a durable queue.
            String queue = channel.queueDeclare().getQueue();
            String id = UUID.randomUUID().toString();
            channel.basicConsume(queue, true, (tag, message) -> {
                if (id.equals(message.getProperties().getCorrelationId())) {
                    reply.complete(message.getBody());
                }
            }, tag -> reply.cancel(false));

            AMQP.BasicProperties properties = new AMQP.BasicProperties.Builder()
                .contentType("application/json")
                .deliveryMode(2)
                .messageId(id) // Sending again under the same id is harmless.
                .correlationId(id)
                .replyTo(queue)
                .timestamp(new Date())
                .userId(factory.getUsername()) // Identifies the tenant.
                .build();
            channel.basicPublish(exchange, "", true, properties, args[1].getBytes(StandardCharsets.UTF_8));
            channel.waitForConfirmsOrDie(30_000); // From here on, the message is not lost.

            System.out.write(reply.get());
            System.out.println();
        }
    }
}
