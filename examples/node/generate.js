// Streams an answer, with nothing but the protos: npm install && node generate.js
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import loader from "@grpc/proto-loader";

const proto = fileURLToPath(new URL("../../protos/octavo/v1/generation.proto", import.meta.url));
const { octavo } = grpc.loadPackageDefinition(loader.loadSync(proto, { defaults: true }));
const address = process.env.OCTAVO_ADDRESS ?? "127.0.0.1:50051";
const service = new octavo.v1.GenerationService(address, grpc.credentials.createInsecure());

const request = {
  chat: { messages: [{ role: "user", content: "Name three rivers." }] },
  sampling: { temperature: 0 },
  stopping: { maxTokens: 40 },
};
for await (const reply of service.streamGenerate(request, { deadline: Date.now() + 60_000 })) {
  process.stdout.write(reply.choices[0].text);
}
console.log();
service.close();
