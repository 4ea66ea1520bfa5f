// TorchServe 0.12's own server, with two things that it has no setting for: keys that are given to it, and a drain.
// The JVM runs this file as source, in place of ModelServer.main.

import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import io.netty.buffer.Unpooled;
import io.netty.channel.*;
import io.netty.handler.codec.http.*;
import io.netty.util.ReferenceCountUtil;
import io.netty.util.internal.logging.InternalLoggerFactory;
import io.netty.util.internal.logging.Slf4JLoggerFactory;
import java.io.IOException;
import java.lang.reflect.Field;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.GeneralSecurityException;
import java.time.Instant;
import java.util.ConcurrentModificationException;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Supplier;
import org.apache.commons.cli.DefaultParser;
import org.pytorch.serve.ModelServer;
import org.pytorch.serve.job.GRPCJob;
import org.pytorch.serve.metrics.MetricCache;
import org.pytorch.serve.servingsdk.impl.PluginsManager;
import org.pytorch.serve.util.*;
import org.pytorch.serve.wlm.*;

public class ManagedModelServer extends ModelServer {
    /** It drains for as long as one of these connections is open, so a deploy that dies does not leave it out. */
    static final Set<Channel> drainers = ConcurrentHashMap.newKeySet();
    /** The connections that are owed an answer, or the rest of one. */
    static final Set<Channel> busy = ConcurrentHashMap.newKeySet();

    ManagedModelServer(ConfigManager config) {
        super(config);
    }

    public static void main(String[] args) {
        try {
            var line = new DefaultParser().parse(ConfigManager.Arguments.getOptions(), args, null, false);
            ConfigManager.init(new ConfigManager.Arguments(line));
            loadKeys(Path.of("key_file.json").toAbsolutePath());
            PluginsManager.getInstance().initialize();
            MetricCache.init();
            InternalLoggerFactory.setDefaultFactory(Slf4JLoggerFactory.INSTANCE);
            var server = new ManagedModelServer(ConfigManager.getInstance());
            Runtime.getRuntime().addShutdownHook(new Thread(server::stop));
            server.startAndWait();
        } catch (IllegalArgumentException error) {
            System.out.println("Invalid configuration: " + error.getMessage());
        } catch (Throwable error) {
            error.printStackTrace();
        }
        System.exit(1);
    }

    static Field field(Class<?> owner, String name) throws NoSuchFieldException {
        Field found = owner.getDeclaredField(name);
        found.setAccessible(true);
        return found;
    }

    /** In place of TokenAuthorization.init, which makes new keys and overwrites the file. */
    static void loadKeys(Path file) throws IOException, ReflectiveOperationException {
        JsonObject keys = JsonParser.parseString(Files.readString(file)).getAsJsonObject();
        field(TokenAuthorization.class, "tokenAuthEnabled").set(null, true);
        field(TokenAuthorization.class, "keyFilePath").set(null, file.toString());
        field(TokenAuthorization.class, "apiKey").set(null, keys.getAsJsonObject("API").get("key").getAsString());
        for (String kind : new String[] {"inference", "management"}) {
            JsonObject key = keys.getAsJsonObject(kind);
            Instant expiry = Instant.parse(key.get("expiration time").getAsString());
            field(TokenAuthorization.class, kind + "Key").set(null, key.get("key").getAsString());
            field(TokenAuthorization.class, kind + "ExpirationTimeMinutes").set(null, expiry);
        }
    }

    @Override
    public ChannelFuture initializeServer(
            Connector connector, EventLoopGroup acceptors, EventLoopGroup workers, ConnectorType type)
            throws InterruptedException, IOException, GeneralSecurityException {
        ChannelFuture closed = super.initializeServer(connector, acceptors, workers, type);
        if (type == ConnectorType.INFERENCE_CONNECTOR) {
            addToConnections(closed.channel(), "http", Gate::new);
        } else if (type == ConnectorType.MANAGEMENT_CONNECTOR) {
            addToConnections(closed.channel(), "aggregator", DrainRoute::new);
        }
        return closed;
    }

    static void addToConnections(Channel listener, String after, Supplier<ChannelHandler> handler) {
        listener.pipeline().addFirst(new ChannelInboundHandlerAdapter() {
            @Override
            public void channelRead(ChannelHandlerContext accepting, Object connection) {
                // TorchServe's own handlers are in place only once the connection is active.
                ((Channel) connection).pipeline().addFirst(new ChannelInboundHandlerAdapter() {
                    @Override
                    public void channelActive(ChannelHandlerContext context) {
                        context.pipeline().addAfter(after, null, handler.get());
                        context.fireChannelActive();
                    }
                });
                accepting.fireChannelRead(connection);
            }
        });
    }

    static FullHttpResponse json(HttpResponseStatus status, String text) {
        var body = Unpooled.copiedBuffer(text + "\n", StandardCharsets.UTF_8);
        var response = new DefaultFullHttpResponse(HttpVersion.HTTP_1_1, status, body);
        response.headers().set(HttpHeaderNames.CONTENT_TYPE, HttpHeaderValues.APPLICATION_JSON);
        HttpUtil.setContentLength(response, body.readableBytes());
        return response;
    }

    /** Those that are with a worker. Its other jobs include its own loading, and requests whose clients have left. */
    static long grpcRequests() throws ReflectiveOperationException {
        long count = 0;
        for (WorkerThread worker : ModelManager.getInstance().getWorkers().values()) {
            Object aggregator = field(WorkerThread.class, "aggregator").get(worker);
            var jobs = (Map<?, ?>) field(BatchAggregator.class, "jobs").get(aggregator);
            try {
                count += jobs.values().stream().filter(GRPCJob.class::isInstance).count();
            } catch (ConcurrentModificationException atWork) {
                count++;
            }
        }
        return count;
    }

    /** Counts a request from its first line to the last byte of its answer. During a drain, a new one gets a 503. */
    static class Gate extends ChannelDuplexHandler {
        boolean refusing;

        @Override
        public void channelRead(ChannelHandlerContext context, Object part) {
            if (part instanceof HttpRequest) {
                refusing = !drainers.isEmpty();
                if (!refusing) {
                    busy.add(context.channel());
                }
            }
            if (!refusing) {
                context.fireChannelRead(part);
                return;
            }
            if (part instanceof LastHttpContent) {
                var response = json(
                        HttpResponseStatus.SERVICE_UNAVAILABLE,
                        "{\"code\": 503, \"type\": \"ServiceUnavailableException\", \"message\": \"It is draining.\"}");
                HttpUtil.setKeepAlive(response, false);
                context.writeAndFlush(response).addListener(ChannelFutureListener.CLOSE);
            }
            ReferenceCountUtil.release(part);
        }

        @Override
        public void write(ChannelHandlerContext context, Object part, ChannelPromise written) {
            boolean interim = part instanceof HttpResponse response && response.status().code() < 200;
            if (part instanceof LastHttpContent && !interim) {
                written.addListener(done -> busy.remove(context.channel()));
            }
            context.write(part, written);
        }

        @Override
        public void channelInactive(ChannelHandlerContext context) {
            busy.remove(context.channel());
            context.fireChannelInactive();
        }
    }

    /** POST /gpufleet/drain, with the management key, begins a drain and tells how many requests are left. */
    static class DrainRoute extends ChannelInboundHandlerAdapter {
        static boolean isDrain(FullHttpRequest request) {
            String header = request.headers().get(HttpHeaderNames.AUTHORIZATION, "");
            String key = TokenAuthorization.parseTokenFromBearerTokenHeader(header);
            return request.method().equals(HttpMethod.POST)
                    && request.uri().equals("/gpufleet/drain")
                    && TokenAuthorization.checkTokenAuthorization(key, TokenAuthorization.TokenType.MANAGEMENT);
        }

        @Override
        public void channelRead(ChannelHandlerContext context, Object message) throws ReflectiveOperationException {
            if (message instanceof FullHttpRequest request && isDrain(request)) {
                request.release();
                drainers.add(context.channel());
                long left = busy.size() + grpcRequests();
                context.writeAndFlush(json(HttpResponseStatus.OK, "{\"requests\": " + left + "}"));
            } else {
                context.fireChannelRead(message);
            }
        }

        @Override
        public void channelInactive(ChannelHandlerContext context) {
            drainers.remove(context.channel());
            context.fireChannelInactive();
        }
    }
}
