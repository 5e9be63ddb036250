// An OpenID provider on loopback. It takes any password, and a login such as `ann+support+audit` names the groups.
import { createServer } from "node:http";
import Provider from "oidc-provider";

const [consoleUrl, secret] = process.argv.slice(2);
const server = createServer().listen(0, "127.0.0.1", () => {
  const issuer = `http://127.0.0.1:${server.address().port}`;
  const provider = new Provider(issuer, {
    clients: [{ client_id: "console", client_secret: secret, redirect_uris: [`${consoleUrl}/sign-in/done`] }],
    claims: { email: ["email"], profile: ["groups"] },
    pkce: { required: () => true },
    findAccount(_, id) {
      const [name, ...groups] = id.split("+");
      return { accountId: id, claims: () => ({ sub: id, email: `${name}@example.com`, groups }) };
    },
  });
  provider.use(async (context, next) => {
    await next();
    if (typeof context.body === "string") context.body = context.body.replace(/@import url\(.*?\);/g, ""); // a web font
  });
  server.on("request", provider.callback());
  process.stdout.write(`issuer ${issuer}\n`);
});
