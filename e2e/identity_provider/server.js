// Serves npm's oidc-provider for the tests and `make dev`. It reads its settings from the working directory for every
// request, so that a test can change users and keys, or cause an outage, without losing the sessions.

import console from 'node:console';
import { createPrivateKey, generateKeyPairSync } from 'node:crypto';
import { existsSync, readFileSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:https';

import Provider from 'oidc-provider';
// @ts-expect-error The package has no types for this file.
import { createMemoryAdapter } from 'oidc-provider/lib/adapters/memory_adapter.js';

/**
 * @typedef {object} Settings
 * @property {string} issuer
 * @property {import('oidc-provider').ClientMetadata[]} clients
 * @property {Record<string, Record<string, unknown>>} users The claims of each login name.
 * @property {string[]} keys The names of the published keys. The first one signs.
 * @property {boolean} isDown
 * @property {boolean} [hasQuirks] Whether it departs from the standards as other providers do.
 * @property {boolean} [omitsIdToken]
 */

/** @returns {Settings} */
const settings = () => JSON.parse(readFileSync('settings.json', 'utf8'));

/**
 * Returns the RSA key of this name. It is kept in a file, with which tests sign tokens of their own.
 * @param {string} kid
 */
function key(kid) {
  const file = `${kid}.der`;
  if (!existsSync(file)) {
    const { privateKey } = generateKeyPairSync('rsa', { modulusLength: 2048 });
    writeFileSync(file, privateKey.export({ format: 'der', type: 'pkcs8' }));
  }
  return { ...createPrivateKey({ key: readFileSync(file), format: 'der', type: 'pkcs8' }).export({ format: 'jwk' }), kid };
}

/**
 * Returns what to change in an answer, to make the device flow like Keycloak's and Google's.
 * @param {import('oidc-provider').OIDCContext} oidc
 * @param {Record<string, unknown>} body
 */
function quirk(oidc, body) {
  if (oidc.route !== 'device_authorization') {
    return body?.error === 'authorization_pending' ? { status: 428 } : {};
  }
  if (!oidc.body?.code_challenge) {
    return { status: 400, body: { error: 'invalid_request' } };
  }
  const { device_code, user_code, verification_uri_complete } = body;
  return { body: { device_code, user_code, verification_url: verification_uri_complete, interval: '1' } };
}

const adapter = createMemoryAdapter();

/** @param {Settings} settings */
function build({ issuer, clients, keys }) {
  const provider = new Provider(issuer, {
    adapter,
    clients,
    jwks: { keys: keys.map(key) },
    cookies: { keys: ['for tests only'] },
    claims: { email: ['email', 'email_verified'], groups: ['groups'] },
    features: { claimsParameter: { enabled: true }, deviceFlow: { enabled: true }, revocation: { enabled: true } },
    findAccount(_, sub, token) {
      // Most providers leave the nonce out of a refreshed token.
      if (settings().hasQuirks && token?.kind === 'RefreshToken') {
        token.nonce = undefined;
      }
      const claims = settings().users[sub];
      return claims && { accountId: sub, claims: () => ({ ...claims, sub }) };
    },
  });
  provider.use(async (context, next) => {
    await next();
    const { body, oidc } = /** @type {{body: any, oidc?: import('oidc-provider').OIDCContext}} */ (context);
    if (settings().omitsIdToken && oidc?.route === 'token') {
      delete body.id_token;
    }
    if (settings().hasQuirks && oidc) {
      Object.assign(context, quirk(oidc, body));
    }
  });
  provider.on('grant.success', ({ oidc }) => console.log(`${oidc.params?.grant_type} for ${oidc.account?.accountId}`));
  provider.on('grant.revoked', () => console.log('revoked a grant'));
  provider.on('grant.error', (_, error) => console.log(`refused: ${error.message}`));
  provider.on('server_error', (_, error) => console.log(error));
  return { keys: keys.join(), serve: provider.callback() };
}

let current = build(settings());
const server = createServer({ cert: readFileSync('tls.crt'), key: readFileSync('tls.key') }, (request, response) => {
  const now = settings();
  if (now.isDown) {
    response.writeHead(503).end();
    return;
  }
  if (now.keys.join() !== current.keys) {
    current = build(now);
  }
  current.serve(request, response);
});
server.listen(Number(settings().issuer.split(':').pop()), '0.0.0.0', () => console.log('listening'));
